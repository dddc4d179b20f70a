import pytest
import torch

from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings, Dense, Priors
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.runs import checkpoint
from bayesnas.settings import Budget
from tests.surgery.checks import Wired

VARIANTS = {
    "units": {"budget": Budget(macs=0.2), "sizes": [0.5], "noise": 0.1},
    "weights": {"lambda_": 0.3, "prior": Priors(conv=["shape", "filter"], linear=["column"])},
}


class Recorder(Observer):
    """Saves at every step, and starts from `state`."""

    def __init__(self, state=None):
        self.state, self.saved = state, []

    def checkpoint_due(self):
        return True

    def save(self, state):
        self.saved.append(checkpoint.encode(state()))

    def restore(self):
        return self.state


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_stage_resumes_to_the_same_weights(variant, digits, tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    model = Wired(
        lambda m, x: m.head(((y := m.stem(x)) + m.branch(y)).relu().flatten(1)),
        stem=nn.Conv2d(1, 8, 3, 2),
        branch=nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        head=nn.Linear(72, 10),
    )
    common = {"epochs": 2, "cycles": 2, "curvature_samples": 64, "dense": Dense(epochs=1)}
    settings = CompressSettings(device="cpu", **common, **VARIANTS[variant])

    def run(observer):
        return Compression(model, digits[0][:4], settings, Hardware(settings)).run(observer)

    result = run(whole := Recorder())
    assert result.macs < result.dense.macs
    # Within the dense stage, between two cuts, and within the fine-tuning.
    for index in 1, 7, -3:
        (file := tmp_path / "state").write_bytes(whole.saved[index])
        run(resumed := Recorder(checkpoint.read(file)))
        assert len(resumed.saved) < len(whole.saved)
        ends = []
        for recorder in whole, resumed:
            file.write_bytes(recorder.saved[-1])
            ends.append(checkpoint.read(file))
        torch.testing.assert_close(*ends, rtol=0, atol=0)
