"""`bayesnas.search`, but ranking by each gate's size alone. It takes the same arguments."""

from unittest import mock

from bayesnas.runs.command import main
from bayesnas.search import candidates
from bayesnas.search.settings import SearchCommand


def magnitude(supernet, *_):
    return {"gate.weight": supernet.scale.square()}


if __name__ == "__main__":
    with mock.patch.object(candidates, "gate_curvature", magnitude):
        main("search", SearchCommand)
