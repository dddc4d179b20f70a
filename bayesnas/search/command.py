"""A search from a named data set to a run folder."""

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.stems import stem_for
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Customs
from bayesnas.errors import UserError
from bayesnas.models.architecture import Architecture
from bayesnas.models.blocks.design import SPACE
from bayesnas.models.cells import space
from bayesnas.models.links import Layout
from bayesnas.models.spaces.darts import INPUTS
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.search.block_command import search_blocks
from bayesnas.search.pipeline import Search
from bayesnas.search.result import SearchResult
from bayesnas.search.settings import SearchCommand


def run(settings: SearchCommand) -> None:
    if settings.space.name == SPACE:
        return search_blocks(settings)
    dataset = load_dataset(settings.dataset, settings.data_root)
    folder = RunFolder("search", settings, dataset.fingerprint)
    classes = len(dataset.classes)
    data = Layout(dataset.full_shape, classes, stem=stem_for(dataset.full_shape))
    hardware = Hardware(settings)
    hardware.seed(settings.seed)
    sizes = settings.space.given()
    model = space(sizes.pop("name"), dataset.shape, classes, stem=stem_for(dataset.shape), **sizes)
    batches, validation, _ = make_loaders(
        dataset, settings.batch_size, hardware, cutout=settings.cutout or 0
    )
    search = Search(
        model, batches, settings, hardware, Customs(settings.loss, validation=validation), data
    )

    def store(found: SearchResult) -> Result:
        assert isinstance(found.architecture, Architecture)
        architecture = replace(found.architecture, dataset=dataset.name)
        folder.write("architecture.json", architecture.to_json().encode())
        result = {"params": found.params, "macs": found.macs, "cell": architecture.notation()}
        result["verdict"] = found.verdict and asdict(found.verdict)
        with suppress(UserError):  # few cells fit one
            result["genotype"] = architecture.to_genotype()
        return result

    execute(folder, hardware, search.run, store, partial(_summarise, folder, settings))


def _summarise(folder: RunFolder, settings: SearchCommand, result: Result) -> Summary:
    rows = _cell_rows(settings.space.name, result)
    size = f"Size to train: {result['params']:,} parameters, {result['macs']:,} MACs."
    arguments = [f"arch={folder.path / 'architecture.json'}"]
    if settings.data_root:
        arguments.append(f"data_root={settings.data_root}")
    command = f"python -m bayesnas.train {shlex.join(arguments)}"
    trial = "epochs=1" if settings.space.name == "tree" else "preset=quick"
    return Summary(rows, f"Next, train it (add {trial} for a trial):\n  {command}", verdict=[size])


def _cell_rows(space: str, result: Result) -> dict[str, str]:
    if space == "darts":
        return {
            f"{kind} {node}": ", ".join(f"{operation}({source})" for operation, source in links)
            for kind, nodes in result["cell"].items()
            for node, links in enumerate(nodes, INPUTS)
        }
    if space == "tree":
        blocks = sorted(Counter(map(len, result["cell"].values())).items())
        return {"blocks": ", ".join(f"{count} with {paths} of 9 paths" for paths, count in blocks)}
    return {"cell": result["cell"]}
