"""The built-in search spaces. Each is a network of `Choice`s, as a user's own is."""

from bayesnas.models.spaces.base import Space
from bayesnas.models.spaces.darts import Darts
from bayesnas.models.spaces.nasbench201 import NasBench201
from bayesnas.models.spaces.tree import Tree

SPACES: dict[str, Space] = {"darts": Darts(), "tree": Tree(), "nasbench201": NasBench201()}
