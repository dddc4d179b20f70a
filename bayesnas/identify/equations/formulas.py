"""A network as a SymPy expression, and an expression as text."""

import builtins
import keyword
import re
from collections.abc import Sequence

import numpy as np
import sympy
import torch
from sympy.printing.str import StrPrinter
from torch import Tensor

from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.networks import UNUSED, MathNets, units_of
from bayesnas.identify.equations.operations import OPERATIONS

DIGITS, MOST_DIGITS = 6, 15  # SymPy prints no more of a float64
_LATEX_ESCAPES = {ord(mark): f"\\{mark}" for mark in "#$%&_{}"} | {
    ord("\\"): r"\textbackslash{}",
    ord("^"): r"\^{}",
    ord("~"): r"\~{}",
}


def expression(network: MathNets, monomials: Monomials, digits: int = DIGITS) -> sympy.Expr:
    """Of the first network, with `digits` digits in each number."""
    parts = [_polynomial(network.weight[0, 0], monomials, digits)]
    for kind, weights in zip(network.kinds[0].tolist(), units_of(network.weight)[0], strict=True):
        if kind == UNUSED:
            continue
        if (name := OPERATIONS[kind].name) == "hill":
            parts.append(_hill(weights, monomials, digits))
            continue
        h, p, q = (_polynomial(polynomial, monomials, digits) for polynomial in weights)
        for factor, function in [(p, getattr(sympy, name)), (q, sympy.cos)]:
            parts += [term * function(h) for term in sympy.Add.make_args(factor)]
    return sympy.Add(*parts)


def _polynomial(weights: Tensor, monomials: Monomials, digits: int) -> sympy.Expr:
    present = weights.nonzero().flatten().tolist()
    return sympy.Add(*(_number(float(weights[n]), digits) * monomials.symbolic(n) for n in present))


def _hill(weights: Tensor, monomials: Monomials, digits: int) -> sympy.Expr:
    """In the usual form `a / (K + x^n)` if it has one input, which is never negative."""
    argument, height, exponent = weights[0], weights[1], 1 + float(weights[2, 0])
    present = argument.nonzero().flatten().tolist()
    constant = float(argument.abs().max() ** -exponent)
    if len(present) == 1 and 1e-100 < constant < 1e100:
        base = monomials.symbolic(present[0])
    else:
        base, constant = sympy.Abs(_polynomial(argument, monomials, digits), evaluate=False), 1.0
    terms = sympy.Add.make_args(_polynomial(height * constant, monomials, digits))
    below = _number(constant, digits) + base ** _number(exponent, digits)
    return sympy.Add(*(term / below for term in terms))


def _number(value: float, digits: int) -> sympy.Expr:
    rounded = float(f"{value:.{digits}g}")
    if rounded.is_integer() and abs(rounded) < 10**digits:
        return sympy.Integer(rounded)
    return sympy.Float(rounded)


def values_of(formula: sympy.Expr, symbols: Sequence[sympy.Symbol], inputs: Tensor) -> Tensor:
    """At `[inputs, rows]`, with the digits that `as_text` prints."""
    with np.errstate(all="ignore"):
        values = sympy.lambdify(symbols, formula, "numpy", dummify=True)(*inputs.numpy())
    return torch.as_tensor(values, dtype=torch.float64).expand(inputs.shape[1:])


class _Printer(StrPrinter):
    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        """`sympify` would take `I`, `gamma` or `flow rate` for something else."""
        name = symbol.name
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        taken = hasattr(sympy, name) or hasattr(builtins, name)
        return name if plain and not taken else f"Symbol({name!r})"


def as_text(formula: sympy.Expr) -> str:
    """`sympy.sympify` reads it back, whatever the names of the columns."""
    return _Printer({"full_prec": False}).doprint(formula)


def as_latex(output: str, formula: sympy.Expr) -> str:
    left = sympy.Symbol(output.rstrip("'") or output)
    names = {
        symbol: rf"\text{{{symbol.name.translate(_LATEX_ESCAPES)}}}"
        for symbol in {left, *formula.free_symbols}
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)?", symbol.name)
    }
    name, right = (sympy.latex(side, symbol_names=names) for side in (left, formula))
    return f"{name}{output.removeprefix(left.name)} = {right}"
