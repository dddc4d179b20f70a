"""The model of `tests/stored/saved-1`."""

from torch import nn


class Residual(nn.Module):
    """It loses input features and its branch, and its head gets a bias."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(24, 16), nn.Linear(16, 3, bias=False)
        self.branch = nn.Sequential(nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 16))
        self.stem.weight.data[:, ::2] *= 0.01

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + 1e-4 * self.branch(x)).relu())
