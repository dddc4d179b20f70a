"""Every example in the manual runs: at a smaller size, and on stand-ins for what is downloaded."""

import re
import shlex

import pytest

from tests.commands.cli import ROOT, command, python
from tests.manual.stand_ins import OTHER_NAMES, provide

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[sc]*/*.md"))]
BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
SMALLER = {
    "search.* space=blocks": "dataset.limit=256 budget.macs=2e4 epochs=2 cycles=1 calibration=0",
    "search.* space=tree": "space.cells=3 space.channels=4 dataset=digits dataset.limit=64 "
    "cycles=1",
    "search": "space.cells=3 space.channels=4 space.nodes=1 dataset.limit=64 epochs=1 cycles=1",
    "train.* arch=(small|tree-run)": "dataset.limit=64 epochs=1 calibration=0",
    "train.* dataset=imagenet": "network.cells=3 network.channels=4 batch_size=8 epochs=1",
    # Long enough to beat chance, or `compress` refuses the network.
    "train": "network.cells=3 network.channels=4 dataset.limit=320 batch_size=16 epochs=2 "
    "drop_path=0 calibration=0",
    "compress.* dataset.path=corpus": "dataset.length=16",
    "compress.* model=hf": "curvature_samples=32 budget.macs=0.5",
    "compress.* model=timm": "dataset.size=32 dense.epochs=4 batch_size=8 epochs=0 cycles=1 "
    "budget.latency=1e3 calibration=0",
    "compress.* model.weights": "dataset.limit=320 epochs=0 calibration=0",
    "compress": "dataset.limit=320 dense.epochs=3 batch_size=32 epochs=1 curvature_samples=32 "
    "calibration=32",
    "predict": "",
    "identify.* task=dynamics": "preset=quick dataset.validation=0.34 dynamics.cycles=2",
    "identify": "preset=quick",
}


def run_line(line):
    _, _, module, *arguments = shlex.split(line, comments=True)
    provide(argument.partition("=")[2] for argument in arguments)
    smaller = next(x for start, x in SMALLER.items() if re.search(f"bayesnas.{start}", line))
    if "devices=" in line:  # the other ranks repeat the process's own command line
        return python("-m", module, *arguments, *smaller.split(), cwd=".").returncode
    return command(module.removeprefix("bayesnas."), *arguments, *smaller.split())


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names, text = {}, page.read_text("utf-8")
    for pattern, other in OTHER_NAMES.items():
        text = re.sub(pattern, other, text)
    for language, code in BLOCK.findall(text):
        if language == "python":
            provide(re.findall(r'"(.+?)"', code))
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("python -m bayesnas."):
                assert run_line(line) == 0, line


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
