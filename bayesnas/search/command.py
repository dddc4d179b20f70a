"""A search from a named data set to a run folder."""

import shlex
from dataclasses import replace
from functools import partial

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.stems import stem_for
from bayesnas.engine.hardware import Hardware
from bayesnas.models.architecture import INPUTS, Layout
from bayesnas.models.operations import OPERATIONS
from bayesnas.models.supernet import DartsSupernet
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.search.pipeline import Search, SearchResult
from bayesnas.search.settings import SearchCommand


def run(settings: SearchCommand) -> None:
    dataset = load_dataset(settings.dataset, settings.data_root)
    layout = Layout(dataset.full_shape, len(dataset.classes), stem=stem_for(dataset.full_shape))
    hardware, space = Hardware(settings), settings.space
    hardware.seed(settings.seed)
    supernet = DartsSupernet(
        dataset.shape,
        len(dataset.classes),
        cells=space.cells,
        channels=space.channels,
        nodes=space.nodes,
        operations=tuple(OPERATIONS) if space.operations is None else space.operations,
    )
    batches, validation, _ = make_loaders(dataset, settings.batch_size, hardware, cutout=0)
    search = Search(supernet, batches, settings, hardware, layout)
    folder = RunFolder("search", settings, dataset.fingerprint)

    def store(found: SearchResult) -> Result:
        architecture = replace(found.architecture, dataset=dataset.name)
        folder.write("architecture.json", architecture.to_json().encode())
        return {"params": found.params, "macs": found.macs, "cell": architecture.notation()}

    work = partial(search.run, validation=validation)
    execute(folder, hardware, work, store, partial(_summarise, folder, settings))


def _summarise(folder: RunFolder, settings: SearchCommand, result: Result) -> Summary:
    rows = {
        f"{kind} {node}": ", ".join(f"{operation}({source})" for operation, source in links)
        for kind, nodes in result["cell"].items()
        for node, links in enumerate(nodes, INPUTS)
    }
    rows["to train"] = f"{result['params']:,} parameters, {result['macs']:,} MACs"
    arguments = [f"arch={folder.path / 'architecture.json'}"]
    if settings.data_root:
        arguments.append(f"data_root={settings.data_root}")
    command = f"python -m bayesnas.train {shlex.join(arguments)}"
    return Summary(rows, f"Next, train it (add preset=quick for a trial):\n  {command}")
