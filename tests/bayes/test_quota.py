import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesnas.bayes.quota import Quota
from bayesnas.bayes.topology import Arc, Topology

GROUPS = st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9), st.booleans()), min_size=1)


@given(GROUPS, st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_each_pool_keeps_its_best(groups, most):
    pool, merit, alive = map(torch.tensor, zip(*groups, strict=True))
    wanted = set()
    for number, places in enumerate([*most, len(groups)]):
        members = [i for i, (own, _, live) in enumerate(groups) if live and own == number]
        wanted.update(sorted(members, key=lambda i: -groups[i][1])[:places])
    best = Quota(pool, torch.tensor(most)).best(merit.float(), alive)
    assert set(best.nonzero().flatten().tolist()) == wanted


def test_the_last_rivals_stay_until_the_end():
    quota = Quota(torch.zeros(4, dtype=torch.long), torch.tensor([1]))
    assert [int(quota.scheduled(p).most) for p in (0, 0.3, 0.5, 0.99, 1)] == [4, 3, 2, 2, 1]


def test_an_arc_is_worth_no_more_than_its_best_path():
    topology = Topology([Arc(0, 1), Arc(0, 1), Arc(0, 2), Arc(1, 2)], inputs=[0], outputs=[2])
    assert topology.bottlenecks([9, 1, 2, 5]) == [5, 1, 2, 5]
    assert topology.bottlenecks([3, 1, 2, 5]) == [3, 1, 2, 3]
