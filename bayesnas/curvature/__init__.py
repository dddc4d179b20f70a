"""The diagonal of the loss's Gauss-Newton matrix, for weights and for gates."""

from bayesnas.curvature.gates import Gate, gate_curvature
from bayesnas.curvature.hessian import hessian_diagonal
from bayesnas.curvature.stream import METHODS

__all__ = ["METHODS", "Gate", "gate_curvature", "hessian_diagonal"]
