"""Held-out samples are never trained on, and a sorted loader is shuffled."""

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from bayesnas.task import Task
from bayesnas.task.splitting import split_batches

NUMBERS = torch.arange(200)
DATA = TensorDataset(NUMBERS[:, None].float(), NUMBERS)


class Plain:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(DataLoader(DATA, 20))


LOADERS = {
    "in order": lambda: DataLoader(DATA, 20),
    "shuffled": lambda: DataLoader(DATA, 32, shuffle=True, drop_last=False),
    "a list": lambda: list(DataLoader(DATA, 20)),
    "a list of many shapes": lambda: [
        (x.expand(-1, 1 + int(y[0])), y) for x, y in DataLoader(DATA, 20)
    ],
    "any iterable": Plain,
    "a batch sampler": lambda: DataLoader(
        DATA, batch_sampler=[rows.tolist() for rows in torch.randperm(200).split(20)]
    ),
}


def labels(batches):
    return torch.cat([Task().load(raw).targets for raw in batches]).tolist()


@pytest.mark.parametrize("name", LOADERS)
def test_a_tenth_is_held_out_and_the_rest_is_mixed(name):
    torch.manual_seed(0)
    training, held_out, _ = split_batches(loader := LOADERS[name](), Task(), True)
    assert len(apart := labels(held_out)) == 20
    for _ in range(2):
        assert sorted((seen := labels(training)) + apart) == NUMBERS.tolist()
        assert seen != sorted(seen) and len(list(training)) == len(training)
    assert sorted(labels(loader)) == NUMBERS.tolist()


@pytest.mark.parametrize(
    "sampler",
    [SubsetRandomSampler(range(100)), WeightedRandomSampler([1] * 100 + [0] * 100, 400)],
)
def test_samples_that_the_users_sampler_leaves_out_stay_out(sampler):
    training, held_out, _ = split_batches(DataLoader(DATA, 20, sampler=sampler), Task(), True)
    training, held_out = labels(training), labels(held_out)
    assert held_out and max(training + held_out) < 100 and not {*training} & {*held_out}


def test_nothing_is_held_out_beside_validation_data():
    training, held_out, _ = split_batches(DataLoader(DATA, 20), Task(), False)
    assert held_out is None and sorted(labels(training)) == NUMBERS.tolist()
