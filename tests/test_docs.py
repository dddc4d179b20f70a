"""The manual's examples run, at a smaller size. Those that need a download are only parsed."""

import re
import shlex
from unittest import mock

import pytest

from tests.commands.cli import ROOT, command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[sc]*/README.md"))]
BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
AT_HAND = re.compile(
    r"dataset=(digits|folder|arrays|table)\b| (arch|run|model.name)=runs/|dataset.name=lorenz"
)
SMALLER = {
    "search": "space.cells=3 space.channels=4 space.nodes=1 dataset.limit=64 epochs=1 cycles=1",
    # Long enough to beat chance, or `compress` refuses the network.
    "train": "network.cells=3 network.channels=4 dataset.limit=320 batch_size=16 epochs=2 "
    "drop_path=0 calibration=0",
    "compress": "dataset.limit=320 dense.epochs=3 batch_size=32 epochs=1 curvature_samples=32 "
    "calibration=32",
    "predict": "",
    "identify": "preset=quick",
}


def run_line(line):
    _, _, module, *arguments = shlex.split(line, comments=True)
    name = module.removeprefix("bayesnas.")
    if AT_HAND.search(line) and "devices=" not in line:
        return command(name, *arguments, *SMALLER[name].split())
    with mock.patch(f"{module}.command.run"):
        return command(name, *arguments)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("python -m bayesnas."):
                assert run_line(line) == 0, line


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
