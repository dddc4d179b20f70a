import shlex
from contextlib import chdir, redirect_stdout
from io import StringIO

import pytest

from tests.commands.cli import command
from tests.data.files import COLOURS, photos
from tests.data.test_bad_data import SIZES

CLASSES = {"=bleu(é)": COLOURS["blue"], "red": COLOURS["red"]}
SEARCH = ["dataset=folder", 'dataset.path="mes données"', *SIZES, "space.nodes=1", "epochs=1"]


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Large photos, a search on them, and the training that it suggests, run from elsewhere."""
    home = tmp_path_factory.mktemp("home")
    photos(home / "mes données", 20, (90, 70), CLASSES)
    with chdir(home), redirect_stdout(StringIO()) as printed:
        assert command("search", *SEARCH, "batch_size=12", f"out={home / 'search'}") == 0
    _, _, _, *suggested = shlex.split(printed.getvalue().splitlines()[-1])
    sizes = "epochs=4", "batch_size=4", "auxiliary=0"
    assert command("train", *suggested, *sizes, f"out={home / 'train'}") == 0
    return home
