"""`bayesnas.search`, but ranking by each gate's size alone. It takes the same arguments."""

from unittest import mock

from bayesnas.runs.command import main
from bayesnas.search.pipeline import SearchCycle
from bayesnas.search.settings import SearchCommand


def magnitude(cycle, batches):
    return cycle.subject.scale.square()


if __name__ == "__main__":
    with mock.patch.object(SearchCycle, "curvature", magnitude):
        main("search", SearchCommand)
