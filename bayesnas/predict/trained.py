"""The trainable network in the folder of a finished `bayesnas.train`."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bayesnas.models.architecture import Architecture
from bayesnas.models.blocks.design import BlockArchitecture
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.models.cells import FoundNetwork
from bayesnas.models.weights import load_weights
from bayesnas.predict.archive import load_model


class TrainedRun(NamedTuple):
    """The network takes values that are standardised by `mean` and `std`."""

    folder: Path
    architecture: Architecture | BlockArchitecture
    classes: list[str]
    mean: list[float]
    std: list[float]
    tensors: dict[str, Tensor]

    @staticmethod
    def load(folder: Path) -> "TrainedRun":
        exported, architecture = load_model(folder), Architecture.load(folder)
        # An export names tensors by kind, then by path: the standardisation is 0, the network 1.
        pairs = zip(exported.model.names, exported.model.buffers(), strict=True)
        tensors = {name.partition("_")[2]: tensor for name, tensor in pairs}
        mean, std = (tensors[f"0_{name}"].flatten().tolist() for name in ("mean", "std"))
        return TrainedRun(folder, architecture, exported.classes, mean, std, tensors)

    def network(self) -> FoundNetwork | BlockNetwork:
        found = self.architecture
        model = FoundNetwork(found) if isinstance(found, Architecture) else BlockNetwork(found)
        keys = {name: "1_" + name.replace(".", "_") for name in model.state_dict()}
        weights = {name: self.tensors[key] for name, key in keys.items() if key in self.tensors}
        load_weights(model, weights, str(self.folder))
        return model
