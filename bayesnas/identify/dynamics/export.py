"""One step of the model as a file that needs only PyTorch."""

import io
import json
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bayesnas.identify.dynamics.committee import Committee
from bayesnas.runs.export import ABOUT, ABOUT_FORMAT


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
    example = tuple(torch.zeros(shape, dtype=torch.float64) for shape in shapes)
    batch = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        CommitteeStep(model), example, dynamic_shapes=({0: batch}, {1: batch}, {1: batch})
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would carry this machine's paths
    about = {
        "format": ABOUT_FORMAT,
        "inputs": list(inputs),
        "outputs": list(outputs),
        "members": members,
        "lags": lags,
        "memory": memory,
    }
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={ABOUT: json.dumps(about)})
    return file.getvalue()
