import re
import shlex
from pathlib import Path

from tests.commands.cli import ROOT, command
from tests.data.test_bad_data import SIZES

SMALLER = {
    "search": [*SIZES, "space.nodes=1", "dataset.limit=64", "epochs=1"],
    "train": ["network.cells=3", "network.channels=4", "epochs=1"],
}


def test_the_examples_of_the_manual_page_run(tmp_path, monkeypatch):
    page = (ROOT / "docs/own-data.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
            continue
        for _, _, module, *arguments in map(shlex.split, code.splitlines()):
            name = module.removeprefix("bayesnas.")
            assert command(name, *arguments, *SMALLER.get(name, [])) == 0
    assert len(Path("classes.csv").read_bytes().splitlines()) == 1 + len(
        [*Path("photos/3").iterdir()]
    )
