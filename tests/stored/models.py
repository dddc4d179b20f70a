"""The models of the stored runs, for the bundled digits. A change here would orphan those runs."""

from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    """Layers without biases, a branch that is useless, one that ends in no affine map, a padded
    shortcut and flattened features.
    """

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 6, 3, 2, bias=False), nn.BatchNorm2d(6), nn.ReLU())
        self.idle = nn.Sequential(nn.Conv2d(6, 8, 1), nn.ReLU(), nn.Conv2d(8, 6, 1))
        self.squashed = nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.Tanh())
        self.wider = nn.Conv2d(6, 10, 1, bias=False)
        self.head = nn.Linear(90, 10)

    def forward(self, x):
        x = self.stem(x)
        x = x + 1e-4 * self.idle(x)
        x = x + self.squashed(x)
        x = self.wider(x) + functional.pad(x, (0, 0, 0, 0, 2, 2))
        return self.head(x.relu().flatten(1))


class Reader(nn.Module):
    """Stacked recurrent layers, a stock transformer layer, and a width written as a number."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True)
        self.embed = nn.Linear(6, 8)
        self.block = nn.TransformerEncoderLayer(8, 4, 16, 0.0, batch_first=True)
        self.last = nn.Linear(8, 6)
        self.head = nn.Linear(48, 10)

    def forward(self, x):
        x = self.block(self.embed(self.lstm(x[:, 0])[0]))
        return self.head(self.last(x).relu().view(-1, 48))
