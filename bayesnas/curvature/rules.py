"""The curvature's column of the table of operators."""

from torch.fx import Node

from bayesnas.operators.curvature.base import Rule
from bayesnas.operators.table import OPERATORS, operator_of

RULES = {name: o.curvature for name, o in OPERATORS.items() if isinstance(o.curvature, Rule)}


def rule_for(node: Node) -> Rule | None:
    rule = operator_of(node).curvature
    return rule if isinstance(rule, Rule) else None
