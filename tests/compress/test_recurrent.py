"""An LSTM classifier goes through `compress`."""

import subprocess
import sys

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.compress import Budget, compress
from bayesnas.deploy.capture import capture
from bayesnas.graph.cost import count_macs, count_params

PLAIN_PYTORCH = """
import sys, torch
sys.modules["bayesnas"] = None
inputs, expected = torch.load("check.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), expected)
"""


class RowReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 48, batch_first=True), nn.Linear(48, 10)

    def forward(self, images):
        return self.head(self.lstm(images)[1][0][-1])


@pytest.fixture
def trained():
    """The model, its training batches and held-out digits."""
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    images, labels = torch.tensor(digits.images / 8 - 1).float(), torch.tensor(digits.target)
    train, held = ((images[rows], labels[rows]) for rows in order.split(1400))
    batches, model = DataLoader(TensorDataset(*train), 64, shuffle=True), RowReader()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(8):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return model, batches, held


def test_an_lstm_classifier_compresses_and_runs_with_pytorch_alone(trained, tmp_path):
    model, batches, (images, labels) = trained
    result = compress(model, batches, budget=Budget(macs=0.35), epochs=6, cycles=6, device="cpu")
    assert result.widths["lstm.l0"] == result.model.lstm.weight_hh_l0.shape[1] < 30
    assert count_macs(result.model, images) == result.macs <= 0.35 * count_macs(model, images)
    assert count_params(result.model) == result.params
    with torch.no_grad():
        dense, small = model(images), result.model(images)
    before, after = ((x.argmax(1) == labels).float().mean() for x in (dense, small))
    assert before > 0.93 and after > before - 0.03

    program = capture(result.model, images)
    assert torch.ops.aten.lstm.input in {node.target for node in program.graph.nodes}
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((images, small), tmp_path / "check.pt")
    subprocess.run([sys.executable, "-c", PLAIN_PYTORCH], cwd=tmp_path, check=True)
