"""Training the chain of blocks in an architecture file afresh."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from bayesnas.data.dataset import Dataset
from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.models.blocks.design import BlockArchitecture
from bayesnas.models.blocks.parsing import check_blocks
from bayesnas.runs.execute import execute
from bayesnas.runs.folder import ModelPrint, RunFolder
from bayesnas.runs.origin import data_of_run, folder_of
from bayesnas.train.block_run import BlockRun, block_dataset, is_table
from bayesnas.train.block_summary import summarise_blocks
from bayesnas.train.block_training import BlockTraining, with_block_recipe
from bayesnas.train.settings import TrainCommand

# The network was sized for the data as its search read them.
AS_SEARCHED = "size", "inputs", "targets", "decimal"


def train_blocks(architecture: BlockArchitecture, settings: TrainCommand) -> None:
    settings = with_block_recipe(_as_searched(architecture, settings))
    dataset = block_dataset(settings)
    architecture = _for_data(architecture, dataset)
    folder = RunFolder("train", settings, dataset.fingerprint, ModelPrint(architecture.to_json()))
    run = BlockRun(folder, settings, dataset, hardware := Hardware(settings))
    training = BlockTraining(architecture, run.loaders.train, settings, hardware)
    execute(
        folder,
        hardware,
        partial(training.run, validation=run.loaders.validation),
        run.store,
        partial(summarise_blocks, folder),
        partial(run.calibration, epochs=training.trainer.settings.epochs),
    )


def _as_searched(architecture: BlockArchitecture, settings: TrainCommand) -> TrainCommand:
    data, (earlier, _) = settings.dataset, data_of_run(folder_of(Path(str(settings.arch))))
    if (data.name, data.path) == (earlier.name, earlier.path):
        taken = {key: getattr(data, key) or getattr(earlier, key) for key in AS_SEARCHED}
        data = replace(data, **taken, encoding=earlier.encoding)
    usual = settings.loss == TrainCommand.loss and data.name == architecture.dataset
    return replace(settings, dataset=data, loss=(usual and architecture.loss) or settings.loss)


def _for_data(architecture: BlockArchitecture, dataset: Dataset) -> BlockArchitecture:
    columns = architecture.columns if dataset.shape == architecture.input_shape else None
    moved = replace(
        architecture,
        input_shape=dataset.shape,
        outputs=len(dataset.classes),
        table=is_table(dataset),
        columns=columns,
    )
    if moved.axes != architecture.axes:
        made, given = (("a table", "signals", "images")[x.axes] for x in (architecture, moved))
        raise UserError(f"These blocks are for {made}, but the data are {given}: search them anew.")
    check_blocks(moved)
    return moved
