"""One step of the model as a file that needs only PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bayesnas.deploy.floating import build_pt2
from bayesnas.identify.dynamics.committee import Committee
from bayesnas.task import Batch


class CommitteeStep(nn.Module):
    """From `inputs`, `[batch, lags + 1, inputs]`, each member's last `outputs`,
    `[members, batch, lags, outputs]`, and its `memory`, to its next output and memory.
    """

    def __init__(self, model: Committee) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, outputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        model, simulator = self.model, self.model.simulator
        inputs = model.input_scale.standard(inputs).flatten(1).expand(len(model.weights), -1, -1)
        regressors = torch.cat([inputs, model.output_scale.standard(outputs).flatten(2)], -1)
        output, memory = simulator.step(simulator.stepper.affine(model.weights), regressors, memory)
        return model.output_scale.restored(output), memory.clone()


def export_step(model: Committee, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    """The bytes of `model.pt2`: in float64 and the data's units, for any batch size."""
    members, lags, memory = len(model.weights), model.lags, model.simulator.stepper.memory
    shapes = (2, lags + 1, len(inputs)), (members, 2, lags, len(outputs)), (members, 2, memory)
    random = torch.Generator().manual_seed(0)
    example = tuple(torch.rand(x, generator=random, dtype=torch.float64) for x in shapes)
    about = {
        "inputs": list(inputs),
        "outputs": list(outputs),
        "members": members,
        "lags": lags,
        "memory": memory,
    }
    return build_pt2(CommitteeStep(model), Batch(example), [(0, 0), (1, 1), (2, 1)], about)
