"""DARTS's `Genotype(...)` text. It is parsed as data, and never evaluated."""

import ast
from typing import Any

from bayesnas.errors import UserError
from bayesnas.models.links import Cells, Link
from bayesnas.models.spaces.darts import INPUTS, Darts

FIELDS = {"normal": "normal", "reduction": "reduce"}
ORDER = ("normal", "normal_concat", "reduce", "reduce_concat")


def to_genotype(cells: Cells) -> str:
    parts = []
    for kind, nodes in Darts().notation(cells).items():
        for node, pairs in enumerate(nodes, INPUTS):
            if len(pairs) != 2:
                raise UserError(
                    f"A Genotype has two operations at each node, but node {node} of the {kind} "
                    f"cell has {len(pairs)}: search with fan_in=2."
                )
        concat = list(range(INPUTS, INPUTS + len(nodes)))
        flat = [pair for pairs in nodes for pair in pairs]
        parts += [f"{FIELDS[kind]}={flat}", f"{FIELDS[kind]}_concat={concat}"]
    return f"Genotype({', '.join(parts)})"


def from_genotype(text: str) -> Cells:
    """`text` may assign it to a name, as DARTS's own files do."""
    try:
        nodes = list(ast.walk(ast.parse(text.strip())))
    except (SyntaxError, MemoryError) as error:
        raise UserError(f"the Genotype does not parse: {error}") from error
    calls = [node for node in nodes if isinstance(node, ast.Call) and _calls(node, "Genotype")]
    if len(calls) != 1:
        raise UserError(f"it holds {len(calls)} Genotypes, not one")
    given = dict(zip(ORDER, calls[0].args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in calls[0].keywords}
    return {kind: _links(given, field) for kind, field in FIELDS.items()}


def _links(given: dict[str, ast.expr], field: str) -> tuple[Link, ...]:
    pairs, concat = _sequence(given, field), _sequence(given, f"{field}_concat")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or [type(part) for part in pair] != [str, int]:
            raise UserError(f"{field}[{index}] must be an operation's name and a node's number")
    if len(pairs) % 2:
        raise UserError(f"{field} must have two operations for each node")
    inner = range(INPUTS, INPUTS + len(pairs) // 2)
    if list(concat[: len(inner) + 1]) != list(inner):
        raise UserError(f"{field}_concat must list every inner node, {list(inner)}")
    return tuple(Link(name, source, inner[i // 2]) for i, (name, source) in enumerate(pairs))


def _sequence(given: dict[str, ast.expr], field: str) -> Any:
    if (node := given.get(field)) is None:
        raise UserError(f"{field} is missing")
    try:
        if isinstance(node, ast.Call) and _calls(node, "range") and field.endswith("concat"):
            return range(*map(ast.literal_eval, node.args))
        return list(ast.literal_eval(node))
    except (ValueError, TypeError) as error:
        raise UserError(f"{field} must be a plain list") from error


def _calls(call: ast.Call, name: str) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id == name
