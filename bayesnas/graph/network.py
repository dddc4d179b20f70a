"""An `nn.Module` made of named tensors and a graph."""

import keyword
import re
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor, fx, nn

_READS_STATE = re.compile(r"= (getattr\()*self\..*")
_KEYWORD = re.compile(rf"\.({'|'.join(keyword.kwlist)})\b")


class Program:
    """A graph as a Python function of the module that holds its tensors.

    `fx.GraphModule` would do, but it is traced again when unpickled, which freezes its mode.
    """

    def __init__(self, graph: fx.Graph) -> None:
        code = graph.python_code("self")
        modules = {k: v.__name__ for k, v in code.globals.items() if isinstance(v, ModuleType)}
        values = {k: v for k, v in code.globals.items() if k not in modules}
        # fx writes a module that is named `in` as `self.in`.
        source = _READS_STATE.sub(lambda m: _KEYWORD.sub(r'.__getattr__("\1")', m[0]), code.src)
        self.__setstate__((source, modules, values))

    def __getstate__(self) -> tuple[str, dict[str, str], dict[str, Any]]:
        return self.source, self._modules, self._values

    def __setstate__(self, state: tuple[str, dict[str, str], dict[str, Any]]) -> None:
        self.source, self._modules, self._values = state
        scope = dict(self._values)
        scope.update((name, import_module(path)) for name, path in self._modules.items())
        exec(self.source, scope)
        self._forward = scope["forward"]

    def __call__(self, root: nn.Module, *inputs: Any) -> Any:
        return self._forward(root, *inputs)


class Network(nn.Module):
    """Runs `graph` on `state`, whose tensors keep their dotted names.

    `derived` holds what the graph needs but a checkpoint does not: indices and subgraphs.
    """

    def __init__(
        self,
        graph: fx.Graph,
        state: Mapping[str, Tensor],
        derived: Mapping[str, Tensor | nn.Module],
    ) -> None:
        super().__init__()
        self._program = Program(graph)
        for name, value in {**state, **derived}.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = getattr(owner, step)
            if isinstance(value, nn.Parameter | nn.Module):
                setattr(owner, leaf, value)
            else:
                owner.register_buffer(leaf, value, persistent=name in state)

    def forward(self, inputs: Tensor) -> Any:
        return self._program(self, inputs)
