"""What a finished run says of itself, in the terminal and in its report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Summary:
    """`facts` are names with values. Each of `tables` has a title, and its header as first row.

    `verdict` has the sentences that it opens with. Only the report shows `figures`, which draw
    matplotlib figures, and `layers`, the tables with a row for each layer.
    """

    facts: dict[str, str]
    next_step: str
    tables: dict[str, Sequence[Sequence[str]]] = field(default_factory=dict)
    figures: dict[str, Callable[[], Any]] = field(default_factory=dict)
    verdict: list[str] = field(default_factory=list)
    layers: dict[str, Sequence[Sequence[str]]] = field(default_factory=dict)

    def __str__(self) -> str:
        blocks = [f"{title}\n{_aligned(rows)}" for title, rows in self.tables.items()]
        facts = _aligned(list(self.facts.items()))
        parts = ["\n".join(self.verdict), *blocks, facts, self.next_step]
        return "\n" + "\n\n".join(filter(None, parts))


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
