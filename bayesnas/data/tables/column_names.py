"""Column names as people type them. This module imports no PyTorch, so that mistakes show fast."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from bayesnas.errors import UserError

LISTS = (
    *("inputs", "outputs", "dynamics.test_inputs", "dynamics.test_outputs"),
    *("dataset.inputs", "dataset.targets"),
)
# A name in quotes, or one that runs to the next comma outside brackets.
NAME = re.compile(
    r"""\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")\s*(?=,|$)|((?:\([^()]*\)|\[[^][]*\]|[^,])+)"""
)


def with_names_quoted(argument: str) -> str:
    """Unquoted, Hydra refuses `inputs=[Temp (°C)]`, and reads a column `1.10` as `1.1`."""
    key, _, value = argument.partition("=")
    if key not in LISTS or not (value.startswith("[") and value.endswith("]")):
        return argument
    lists = (  # a sweep has several
        ",".join(
            quoted or QuotedString(bare.strip(), Quote.single).with_quotes()
            for quoted, bare in NAME.findall(names)
            if quoted or bare.strip()
        )
        for names in value[1:-1].split("],[")
    )
    return f"{key}=[{'],['.join(lists)}]"


def plain_name(name: str) -> str:
    """Names that look alike are equal, whatever their spaces and the form of their accents."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def check_names(file: Path, names: Sequence[str], present: Sequence[str], lead: str) -> None:
    """`lead` introduces the names that are `present`."""
    for name in names:
        if present.count(name) > 1:
            raise UserError(f"{file} has two columns named {name}: rename one.")
        if name not in present:
            listed = ", ".join(repr(other[:40]) for other in present[:20]) or "none"
            folded = {other.lower(): other for other in present if other not in names}
            close = difflib.get_close_matches(name.lower(), folded, n=1)
            advice = f" Did you mean {folded[close[0]]}?" if close else ""
            raise UserError(f"{file} has no column {name}. {lead} {listed}.{advice}")
