import itertools

import numpy as np
import pytest

from bayesnas.bayes.knapsack import Decision, best_selection

DECISIONS = [
    Decision([0, 1, 2], 1, 1),
    Decision([3, 4], 0, 1),
    Decision([5, 6, 7], 1, 2, parent=1),
    Decision([8, 9], 1, 1, parent=6),
]


def is_whole(options):
    for decision in DECISIONS:
        count = len(options & set(decision.options))
        present = decision.parent is None or decision.parent in options
        if not (decision.least <= count <= decision.most if present else count == 0):
            return False
    return True


@pytest.mark.parametrize("seed", range(12))
def test_the_selection_is_the_best_of_all_that_fit(seed):
    random = np.random.default_rng(seed)
    merits, costs, room = random.random(10), random.random((10, 2)), 3 * random.random(2)
    subsets = (set(x) for count in range(11) for x in itertools.combinations(range(10), count))
    fitting = [x for x in subsets if is_whole(x) and (costs[list(x)].sum(0) <= room).all()]
    best = max(fitting, key=lambda x: merits[list(x)].sum(), default=None)
    assert best_selection(DECISIONS, merits, costs, room) == best
