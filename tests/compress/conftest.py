import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Trainer
from bayesnas.settings import Training


@pytest.fixture(scope="session")
def digits():
    """Twenty batches to train on, and one to score."""
    data = load_digits()
    images = torch.tensor(data.images[:, None] / 8 - 0.6).float()
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    images, labels = images[order], torch.tensor(data.target)[order]
    batches = list(zip(images[:1280].split(64), labels[:1280].split(64), strict=True))
    return batches, (images[1280:], labels[1280:])


@pytest.fixture(scope="session")
def trained(digits):
    """Tests leave it as it is."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 32, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 10)),
    )
    settings = Training(epochs=6, lr=0.05, device="cpu")
    Trainer(model, digits[0], settings, Hardware(settings)).train()
    return model.eval()
