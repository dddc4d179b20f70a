import ast
from collections import Counter

from tests.commands.cli import ROOT


def test_a_class_name_means_one_thing():
    trees = (ast.parse(file.read_text("utf-8")) for file in ROOT.glob("bayesnas/**/*.py"))
    names = Counter(n.name for t in trees for n in ast.walk(t) if isinstance(n, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
