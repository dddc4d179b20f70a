"""The peers that the benchmarks write from their formulas give what the originals do."""

import pytest
import torch
from torch import nn

from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch
from tools.benchmarks.one_shot_peers import LeastSquares, group_scores


@pytest.mark.parametrize("kind", ["L2", "Taylor"])
def test_the_scores_are_those_of_torch_pruning(kind):
    library = pytest.importorskip("torch_pruning")
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3), nn.Flatten())
    ).eval()
    nn.init.uniform_(model[1].weight)
    batch = Batch((torch.randn(8, 3, 5, 5),), {}, torch.randint(4, (8,)))
    network = Prunable(model, batch)
    ours = group_scores(network, [batch])[kind][network.groups[0].units]

    graph = library.DependencyGraph().build_dependency(model, batch.args[0])
    group = graph.get_pruning_group(model[0], library.prune_conv_out_channels, list(range(6)))
    nn.functional.cross_entropy(model(*batch.args), batch.targets).backward()
    name = {"L2": "GroupMagnitudeImportance", "Taylor": "GroupTaylorImportance"}[kind]
    torch.testing.assert_close(ours, getattr(library.importance, name)()(group))


def test_least_squares_removes_a_copy_and_makes_up_for_it():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Conv1d(8, 4, 1), nn.Conv1d(4, 3, 1)), torch.randn(128, 8, 4)
    model[0].weight.data[1] = 2 * model[0].weight.data[0]
    smaller = LeastSquares(Prunable(model, inputs), [Batch.of(inputs)]).model(
        lambda k: k[:4].sum() < 4
    )
    assert smaller[0].out_channels == 3
    torch.testing.assert_close(smaller(inputs), model(inputs), atol=0.01, rtol=0)
