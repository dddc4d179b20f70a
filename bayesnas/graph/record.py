"""Record one eager run of a model.

The model's own Python runs, so branches, loops and post-processing need no support from us. Below
autograd, operators such as `linear` and `layer_norm` arrive whole, before PyTorch decomposes them.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bayesnas.graph.attributes import integers_in
from bayesnas.graph.nodes import arguments, without_data
from bayesnas.graph.writes import Value, pure_form, written_elsewhere
from bayesnas.modules import named_tensors
from bayesnas.task.batch import tensors_in

aten = torch.ops.aten

# A view can fail on other strides than the recorded ones.
_RESHAPES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_READ_VALUES = {"tolist", "numpy", "__array__"}
# PyTorch tags only what these decompose into.
_SIZED_BY_VALUES = {
    aten.where.default,
    aten.nonzero_numpy.default,
    aten.repeat_interleave.self_Tensor,
    aten.tensor_split.tensor_indices_or_sections,
    aten._pack_padded_sequence.default,
}


@dataclass(eq=False)
class ModuleCall:
    """`source` and `result` are the first tensors that went in and came out."""

    path: str
    kind: str = ""  # the name of the module's class
    source: Node | None = None
    result: Node | None = None
    returned: Any = None  # `Tensor`, a tuple's length, or None for anything else


@dataclass
class Recording:
    """A graph with no in-place operators, and every positional argument given.

    A node's `meta` has its result without data (`val`), the `calls` that it ran in, the path of the
    innermost (`module`), and the `integers` that the Python function was called with. A write
    is `in_place`, and under `no_grad` also `untracked`.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    inputs: list[Node] = field(default_factory=list)
    tensors: dict[Node, Tensor] = field(default_factory=dict)  # what each `get_attr` reads
    calls: list[ModuleCall] = field(default_factory=list)
    state_updates: list[Node] = field(default_factory=list)
    depends_on_values: bool = False  # if so, another batch of these shapes may run otherwise

    @property
    def outputs(self) -> list[Node]:
        return list(arguments(self.graph.output_node())[0])


def record(
    model: nn.Module,
    run: Callable[[], Any],
    inputs: Sequence[Tensor],
    clock: Callable[[], float] | None = None,
) -> Recording:
    """`run` calls `model` on `inputs`. With a `clock`, each node also gets its `seconds`."""
    recorder = _Recorder(model, inputs, clock)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),  # so that a model's own `no_grad` shows; nothing is tracked
        torch._C._AutoDispatchBelowAutograd(),
        recorder.following_modules(model),
        _Functions(recorder),
        recorder,
    ):
        outputs = run()
    return recorder.finish(outputs)


class _Functions(TorchFunctionMode):
    """Only the Python call still has the very objects that sizes were given as."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.recorder.integers = integers_in([args, list(kwargs.values())])
        if getattr(func, "__name__", "") in _READ_VALUES:
            self.recorder.recording.depends_on_values = True
        return func(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(
        self, model: nn.Module, inputs: Sequence[Tensor], clock: Callable[[], float] | None
    ) -> None:
        super().__init__()
        self.recording, self._clock = Recording(), clock
        self.integers: list[int] = []
        self._stack: list[ModuleCall] = []
        # Holding each tensor keeps its id from being used again.
        self._values: dict[int, tuple[Tensor, Value]] = {}
        graph = self.recording.graph
        for index, tensor in enumerate(inputs):
            self.recording.inputs.append(self._source(graph.placeholder(f"input{index}"), tensor))
        for name, tensor in named_tensors(model).items():
            node = self._source(graph.create_node("get_attr", name, name="state"), tensor)
            self.recording.tensors[node] = tensor

    def finish(self, outputs: Any) -> Recording:
        recording = self.recording
        for tensor in list(recording.tensors.values()):
            if id(tensor) in self._values and (value := self._values[id(tensor)][1]).writes:
                recording.state_updates.append(value.node)
        recording.graph.output([self._read(tensor) for tensor in tensors_in(outputs)])
        self._values.clear()
        return recording

    @contextmanager
    def following_modules(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(self._enter, path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            yield

    def _enter(self, path: str, module: nn.Module, *_: Any) -> None:
        self._stack.append(call := ModuleCall(path, type(module).__name__))
        self.recording.calls.append(call)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        call = self._stack.pop()
        first = result[0] if type(result) is tuple and result else result
        if isinstance(first, Tensor):
            call.result = self._read(first)
            call.returned = Tensor if first is result else len(result)
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        call.source = self._read(given[0]) if given else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given: Any = fx.node.map_aggregate((args, kwargs), self._read)
        start = self._clock() if self._clock else 0.0
        result = func(*args, **kwargs)
        seconds = self._clock() - start if self._clock else 0.0
        if _depends_on_values(func, args, result):
            self.recording.depends_on_values = True
        if func._schema.is_mutable:
            node = self._add_write(func, args, kwargs, given)
        elif tensors_in(result) and not (args and result is args[0]):
            node = self._add_call(func, args, given, result)
        else:
            return result
        node.meta["seconds"] = seconds
        return result

    def _add_call(self, func: Any, args: Any, given: Any, result: Any) -> Node:
        if func is aten.detach.default and _is_new(given[0][0]):  # how PyTorch wraps a new tensor
            self._values[id(result)] = result, self._values[id(args[0])][1]
            return given[0][0]
        node = self._emit(*_normalised(func, *given), result)
        views = any(out.alias_info for out in func._schema.returns)
        several = isinstance(result, list | tuple)
        for index, tensor in enumerate(result if several else [result]):
            if isinstance(tensor, Tensor):
                item = self._emit(operator.getitem, (node, index), {}, tensor) if several else node
                value = Value(item)
                if views and torch._C._is_alias_of(tensor, args[0]):  # type: ignore[attr-defined]
                    base = self._values[id(args[0])][1]
                    value = Value(item, base, node, index if several else None, base.owner.writes)
                    if _without_gradient():
                        detached = self._emit(aten.detach.default, (item,), {}, tensor)
                        value = Value(detached, value, detached, None, value.writes)
                elif _without_gradient() and item.all_input_nodes:
                    value = Value(self._emit(aten.detach.default, (item,), {}, tensor))
                self._values[id(tensor)] = tensor, value
        return node

    def _add_write(self, func: Any, args: Any, kwargs: Any, given: Any) -> Node:
        if pure := pure_form(func):
            written = [args[0]]
            node = self._emit(*_normalised(pure, *given), args[0])
            node.meta["in_place"] = True
            moves = torch.Tag.inplace_view in func.tags
            node.meta["untracked"] = _without_gradient() and not moves
        else:
            entries = func._schema.arguments
            named = dict(zip((entry.name for entry in entries), args, strict=False)) | kwargs
            changed = [e.name for e in entries if e.alias_info and e.alias_info.is_write]
            written = tensors_in([named.get(name) for name in changed])
            sources = tuple(map(self._read, tensors_in([args, kwargs])))
        for tensor in written:
            node = node if pure else self._emit(written_elsewhere, sources, {}, tensor)
            if torch.Tag.inplace_view in func.tags:  # `unsqueeze_` changes no memory
                self._values[id(tensor)] = tensor, Value(node)
            else:
                self._values[id(tensor)][1].write(node, self._emit)
        return node

    def _read(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._values:
            node = self._source(self.recording.graph.create_node("get_attr", "constant"), value)
            node.meta["constant"], self.recording.tensors[node] = True, value.detach().clone()
        return self._values[id(value)][1].read(self._emit)

    def _source(self, node: Node, tensor: Tensor) -> Node:
        node.meta["val"], self._values[id(tensor)] = without_data(tensor), (tensor, Value(node))
        return node

    def _emit(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: Any) -> Node:
        node = self.recording.graph.create_node("call_function", target, args, kwargs)
        node.meta.update(
            val=without_data(like),
            calls=tuple(self._stack),
            module=self._stack[-1].path if self._stack else "",
            integers=self.integers,
        )
        return node


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """With each operand in a place of its own, as the rules expect."""
    return torch.einsum(equation, *operands)


def _is_new(node: Node) -> bool:
    return node.op == "call_function" and not node.all_input_nodes


def _without_gradient() -> bool:
    """An `autograd.Function` turns off both kinds of gradient, but has one of its own."""
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


def _depends_on_values(func: Any, args: Any, result: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    sized = func in _SIZED_BY_VALUES or torch.Tag.dynamic_output_shape in func.tags
    return sized or isinstance(result, bool | int | float)


def _normalised(func: Any, args: Any, kwargs: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    kwargs = dict(kwargs)
    omitted = [entry for entry in func._schema.arguments[len(args) :] if not entry.kwarg_only]
    args = (*args, *(kwargs.pop(entry.name, entry.default_value) for entry in omitted))
    if func is aten.einsum.default:
        return einsum, (args[0], *args[1]), {}
    return _RESHAPES.get(func, func), args, kwargs
