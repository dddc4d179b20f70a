"""Weights such as a user brings."""

import torch
from torch.nn import functional

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader
from bayesnas.data.settings import Data
from tests.compress.own import network


def trained_network(data=None, mean=None, std=None, **sizes):
    """`network`, trained on the digits or on `data`, which are standardised unless told how."""
    dataset = load_dataset(data or Data("digits"), mean=mean, std=std)
    inputs, targets = next(iter(Loader(dataset, dataset.train, 512)))
    torch.manual_seed(0)
    model = network(**sizes)
    solver = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        solver.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        solver.step()
    return model
