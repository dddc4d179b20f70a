import pytest
import torch

from bayesnas.bayes.budget import Controller, Limit
from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.updates import entropy
from bayesnas.errors import UserError


def controller(costs, target, base=0):
    limit = Limit("macs", lambda alive: base + float(costs[alive].sum()), lambda _: costs, target)
    return Controller(Prior(Groups.spanning(costs.shape)), [limit], torch.ones_like(costs))


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e6])
def test_the_groups_worth_least_for_their_cost_lose_their_entropy(scale):
    costs, curvature = torch.tensor([1.0, 1, 10, 10, 2]), torch.tensor([1.0, 8, 20, 90, 0])
    budget = controller(costs, target=11)
    alive = budget.decide(scale * curvature, progress=1)
    assert alive.tolist() == [False, True, False, True, False]
    assert (entropy(budget.prior.variance()) > 0).tolist() == alive.tolist()
    # A survivor's variance is 1 - T / h, and its temperature follows its cost.
    prices = (curvature * (1 - budget.prior.variance()) / costs)[alive]
    torch.testing.assert_close(prices[0], prices[1], rtol=1e-3, atol=0)


def test_the_size_falls_along_the_schedule():
    torch.manual_seed(0)
    budget, sizes = controller(torch.ones(100), target=20), []
    for progress in (0.25, 0.5, 0.75, 1):
        budget.prior.alive = budget.decide(torch.rand(100), progress)
        sizes.append(int(budget.prior.alive.sum()))
    assert sizes == [65, 40, 25, 20]


def test_an_impossible_budget_names_the_least_size():
    with pytest.raises(UserError, match=r"budget\.macs allows 900.*1,000"):
        controller(torch.ones(3), target=900, base=1000)
