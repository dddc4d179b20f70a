"""Read the equation of an `einsum`."""

from torch.fx import Node

from bayesnas.graph.nodes import arguments, shape

Labels = tuple[list[list[str]], list[str]]
"""One for each axis of each operand, and of the result."""


def labels_of(node: Node) -> Labels:
    equation, *operands = arguments(node)
    return spelled_out(equation, [len(shape(x)) for x in operands], len(shape(node)))


def spelled_out(equation: str, ranks: list[int], result_rank: int) -> Labels:
    """The axes of an ellipsis are labelled by their distance from its end."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "..." + "".join(sorted(once))

    def labels(term: str, rank: int) -> list[str]:
        before, _, after = term.partition("...")
        return [*before, *map(str, range(len(before) + len(after) - rank, 0)), *after]

    return list(map(labels, given.split(","), ranks)), labels(result, result_rank)
