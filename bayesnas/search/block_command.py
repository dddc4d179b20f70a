"""A search of blocks, from a named data set to a run folder with the trained network."""

from dataclasses import replace
from functools import partial

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Customs
from bayesnas.models.cells import space
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.folder import RunFolder
from bayesnas.search.block_search import BlockSearch
from bayesnas.search.result import SearchResult
from bayesnas.search.settings import SearchCommand
from bayesnas.train.block_run import BlockRun, block_dataset, is_table
from bayesnas.train.block_summary import summarise_blocks


def search_blocks(settings: SearchCommand) -> None:
    dataset = block_dataset(settings)
    folder = RunFolder("search", settings, dataset.fingerprint)
    sizes = settings.space.given()
    blocks = space(sizes.pop("name"), dataset.shape, len(dataset.classes), **sizes)
    shipping = {name: getattr(settings, name) for name in ("onnx", "quantize", "latency_batch")}
    run = BlockRun(folder, settings, dataset, hardware := Hardware(settings), **shipping)
    customs = Customs(settings.loss, validation=run.loaders.validation)
    search = BlockSearch(
        replace(blocks, table=is_table(dataset)), run.loaders.train, settings, hardware, customs
    )

    def store(found: SearchResult) -> Result:
        plain = found.baseline is not None and found.model is found.baseline.model
        rival = found.searched if plain else found.baseline
        supernet = {"params": found.dense.params, "macs": found.dense.macs}
        kept = {"kept": "plain" if plain else "searched", "supernet": supernet}
        return run.store(found.model, rival and rival.model) | kept

    def calibration(found: SearchResult) -> Result:
        return run.calibration(found.model, search.reduction.settings.epochs or 1)

    execute(folder, hardware, search.run, store, partial(summarise_blocks, folder), calibration)
