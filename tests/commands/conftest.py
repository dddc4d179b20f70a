import pytest

from tests.commands.cli import TINY_SEARCH, command


@pytest.fixture(scope="session")
def searched(tmp_path_factory):
    """The folder of a finished search. Tests leave it as it is."""
    run = tmp_path_factory.mktemp("runs") / "l'été, (1)=a"
    assert command("search", *TINY_SEARCH, f"out={run}") == 0
    return run
