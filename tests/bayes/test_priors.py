import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bayesnas.bayes import updates
from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import HardPrior, Prior
from bayesnas.bayes.topology import Arc, Topology

# Two operations from input 0 to node 1, one from 0 to 2 and one from 1 to 2.
CHAIN = Topology([Arc(0, 1), Arc(0, 1), Arc(0, 2), Arc(1, 2)], inputs=[0], outputs=[2])


def test_the_slope_is_the_published_one_and_survives_float32():
    variance, curvature = torch.tensor([1e-5, 0.3, 40.0]), torch.tensor([1e-4, 2.0, 1e3])
    gamma, h = variance.double(), curvature.double()
    posterior = 1 / (1 / gamma + h)
    assert_close(updates.posterior_variance(variance, curvature), posterior.float())
    wanted = ((gamma - posterior) / gamma**2).float()
    assert_close(updates.slope(variance, curvature), wanted, rtol=1e-5, atol=0)


def test_entropy_is_a_gaussians_and_turns_at_the_published_threshold():
    variance = torch.tensor([0.0585, 0.0586, 3.0])
    assert_close(
        updates.entropy(variance), torch.distributions.Normal(0, variance.sqrt()).entropy()
    )
    assert (updates.entropy(variance) > 0).tolist() == [False, True, True]


@pytest.mark.parametrize("axes", [(), (0,), (1, 2, 3), (0, 2, 3), (0, 1), (0, 3)])
def test_a_group_update_matches_the_formulas(axes):
    torch.manual_seed(0)
    weight, curvature = torch.randn(2, 3, 4, 5), torch.rand(2, 3, 4, 5) + 0.1
    prior = Prior(Groups.spanning(weight.shape, axes))
    gamma, w, h = 1, weight.double(), curvature.double() / 0.5
    for _ in range(3):
        prior.update(weight, curvature, 0.5)
        alpha = (gamma - 1 / (1 / gamma + h)) / gamma**2
        omega, norm = ((x.sum(axes, keepdim=True) if axes else x).sqrt() for x in (alpha, w**2))
        gamma = norm / omega
        assert_close(prior.omega, omega.flatten().float())
        assert_close(prior.variance(), gamma.flatten().float())


def test_a_fused_prior_puts_its_switches_in_series():
    prior = Prior(Groups.spanning((2, 3), [1]), Groups.spanning((2, 3), [0]))
    prior.switch = torch.tensor([1.0, 0.0, 1.0, 3.0, 0.25])
    assert_close(prior.element_variance(), torch.tensor([[1 / 2, 3 / 4, 1 / 5], [0, 0, 0]]))


def test_the_hard_prior_heeds_the_edge_and_the_source_node():
    prior = HardPrior(Groups.spanning([7]), CHAIN)
    prior.switch = torch.tensor([1.0, 3.0, 2.0, 5.0, 4.0, 0.0, 0.5])
    operations = [1 / (1 + 1 / 4), 1 / (1 / 3 + 1 / 4), 0, 1 / (1 / 5 + 2 + 1 / 4)]
    assert_close(prior.variance(), torch.tensor([*operations, 4, 0, 0.5]))
    prior.alive[:2] = False
    assert prior.variance()[3] == 0


def test_a_lone_gate_settles_at_the_known_fixed_point():
    weight, curvature = torch.tensor([1.0, 1.0, 2.0, 0.1, 1.0]), torch.tensor([4, 0.5, 1, 50, 0])
    _, switch = Prior(Groups.spanning([5])).settled(weight, curvature, torch.ones(5))
    assert_close(switch, torch.tensor([0.75, 0, 3, 0, 0]), rtol=0, atol=1e-4)


def test_shrinking_minimises_the_proximal_objective():
    prior = Prior(Groups(torch.tensor([0, 0, 1, 1])))
    prior.omega = torch.tensor([2.0, 10.0])
    weight = torch.tensor([3.0, -4.0, 0.3, 0.4])
    prior.shrink(weight, 0.5)
    assert_close(weight, torch.tensor([2.4, -3.2, 0, 0]))


EXTREMES = st.lists(st.sampled_from([0.0, 1e-30, 1e-6, 1.0, 1e6, 1e15]), min_size=7, max_size=7)


@given(EXTREMES, EXTREMES, EXTREMES, st.lists(st.booleans(), min_size=7, max_size=7))
def test_no_variance_is_ever_nan_or_infinite(weight, curvature, temperature, alive):
    weight, curvature, temperature = map(torch.tensor, (weight, curvature, temperature))
    singles = Groups.spanning([7])
    fused = Prior(Groups(torch.arange(7) % 3), Groups(torch.arange(7) // 2))
    for prior in (Prior(singles), fused, HardPrior(singles, CHAIN)):
        prior.alive = torch.tensor(alive)
        _, settled = prior.settled(weight.clamp(max=1e6), curvature, temperature)
        for _ in range(5):
            prior.update(weight, curvature, 0.01)
        for variance in (prior.variance(), prior.element_variance(), prior.variance(settled)):
            assert variance.isfinite().all() and (variance >= 0).all()
            assert not math.isnan(updates.entropy(variance).sum())


def test_paths_that_lead_nowhere_are_not_useful():
    assert CHAIN.useful({0, 2}) == {2}
    assert CHAIN.useful({2, 3}) == {2}
    assert not CHAIN.connected({3})
    assert CHAIN.skeleton([2, 0, 1, 3]) == {1, 3}
