"""A second device, for testing without a GPU.

Its tensors are real ones of PyTorch's spare device type, in memory that CPU kernels work on. As
CUDA does, it refuses operands on two devices, and runs backward passes on another thread. It
counts each operator that would launch work, and each that would make the host wait.

`install` changes PyTorch for good, so it is for a process of its own.
"""

import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

NAME, KEY = "standin", "PrivateUse1"
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These only describe memory, so the CPU's code serves for any device.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_FREE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"}
# PyTorch would split these up, where CUDA has one call.
_WHOLE = ("convolution", "convolution_backward", "copy_", "native_group_norm", "_foreach_")
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"),
    *("cholesky_inverse", "_cholesky_solve_helper"),
}
_INDEXING = {"index", "_index_put_impl_"}
_TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", *_INDEXING}
_GO_BETWEENS = (__file__, "/torch/", "/substitutes.py", "/intercept.py")
_AUTOCAST = ("conv1d", "conv2d", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm")


@dataclass
class Counts:
    """`launches` are by operator, and `waits` by the line that caused them."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


_counting: list[Counts] = []
_kept = []
_refused_types = []
_device_generators = {}


@contextmanager
def counting():
    _counting.append(counts := Counts())
    try:
        yield counts
    finally:
        _counting.pop()


@contextmanager
def without_float64():
    """And no CUDA either."""
    with mock.patch.object(Tensor, "is_cuda", False):
        _refused_types.append(torch.float64)
        try:
            yield
        finally:
            _refused_types.pop()


def note_launch(name):
    for counts in _counting:
        counts.launches[name] += 1


def _note_wait(name):
    if _counting:
        frames = ((f.f_code.co_filename, line) for f, line in traceback.walk_stack(None))
        file, line = next(x for x in frames if not any(part in x[0] for part in _GO_BETWEENS))
        for counts in _counting:
            counts.waits[f"{file}:{line} {name}"] += 1


def install():
    """Returns the device."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        short, _, overload = name.partition(".")
        whole = short in _WHOLE or (short.startswith(_WHOLE[-1]) and "out" not in overload)
        if space != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if whole or has_kernel(full_name, "CPU"):
            operator = getattr(getattr(aten, short), overload or "default")
            kernel = partial(operator.redispatch, _CPU)
            library.impl(name, kernel if short in _VIEWS else partial(_run, operator), KEY)
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, f"Autograd{KEY}")
    _imitate_autocast(library)
    _imitate_cudnn(library)
    _defer_errors_of_hooks()

    # The package's CUDA branches are to run too.
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == NAME)
    torch.cuda.device_of = lambda tensor: nullcontext()
    torch.Generator = _Generator
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda own: (
        _device_storage(clone(own.host)) if own.device.type == NAME else clone(own)
    )
    return torch.device(NAME, 0)


def _device_module():
    """Random numbers come from the CPU's generator, so that a run can equal one on the CPU."""
    module = backend_registration._DummyBackendModule()
    module.get_rng_state = lambda device: torch.get_rng_state()
    module.set_rng_state = lambda state, device: torch.set_rng_state(state)
    module.manual_seed = torch.default_generator.manual_seed
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    return module


def _run(operator, *args, **kwargs):
    name, pairs = operator._opname, []

    def on_host(value):
        if isinstance(value, list | tuple):
            return [on_host(item) for item in value]
        if isinstance(value, Tensor) and not value.is_cpu:
            pairs.append((value, _host_tensor(value)))
            return pairs[-1][1]
        if isinstance(value, torch.UntypedStorage):
            return value.host
        return "cpu" if isinstance(value, torch.device) else value

    def on_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(on_device, value))
        if not isinstance(value, Tensor) or (name == "copy_" and value is args[0]):
            return value
        if value.dtype in _refused_types:
            raise TypeError(f"This device has no {value.dtype}")
        given = next((own for own, host in pairs if host is value), None)
        return (
            _bound(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
            if given is None
            else given
        )

    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        _check(operator, args, kwargs)
        host_args, host_kwargs = on_host(args), {k: on_host(x) for k, x in kwargs.items()}
        # A number that stood for a tensor fits only another overload.
        given = zip(args, operator._schema.arguments, strict=False)
        unwrapped = any(str(x.type) == "Tensor" and isinstance(v, int | float) for v, x in given)
        if name == "_efficientzerotensor":  # which has no memory to share
            operator = aten.zeros.default
        result = (operator.overloadpacket if unwrapped else operator)(*host_args, **host_kwargs)
        if name in ("empty", "empty_strided"):
            result.fill_(1)  # or kernels that are only counted would leave NaNs
        if operator._schema.is_mutable:
            for own, host in pairs:
                if (own.shape, own.data_ptr()) != (host.shape, host.data_ptr()) or name == "set_":
                    _bound(own, host)
        return on_device(result)


def _check(operator, args, kwargs):
    name, values = operator._opname, [*args, *kwargs.values()]
    leaves = [x for v in values for x in (v if isinstance(v, list | tuple) else [v])]
    on_cpu = [x for x in leaves if isinstance(x, Tensor) and x.is_cpu]
    waits = name in _WAITING or (name == "repeat_interleave" and not kwargs.get("output_size"))
    if name == "copy_" and on_cpu:
        waits, on_cpu = args[0].is_cpu or not (len(args) > 2 and args[2]), []
    if name in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        waits = any(x.dtype == torch.bool or x.is_cpu for x in indices)
        on_cpu = [x for x in on_cpu if not any(x is index for index in indices)]
    if torch.Tag.pointwise in operator.tags or name in _TAKE_CPU_SCALARS or "foreach" in name:
        written = args[0] if name.endswith("_") else kwargs.get("out")
        on_cpu = [x for x in on_cpu if x.dim() or x is written]
    if on_cpu or any(_is_cpu_generator(x) for x in leaves):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    if name not in _FREE:
        note_launch(name)
    if waits:
        _note_wait(name)


def _is_cpu_generator(value):
    return isinstance(value, torch._C.Generator) and value._cdata not in _device_generators


class _Generator(torch._C.Generator):
    """The CPU's, which says that it is on the device that it was made for."""

    device = None

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        if generator.device.type == NAME:
            _device_generators[generator._cdata] = generator
        return generator


def _host_tensor(tensor):
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, *layout)


def _bound(tensor, host):
    """Make `tensor` a view of the memory of `host`."""
    layout = host.storage_offset(), host.shape, host.stride()
    storage = _device_storage(host.untyped_storage())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _device_storage(host):
    place = host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*place)
    storage.host = host
    return storage


def _defer_errors_of_hooks():
    """With a device that is written in Python, an error in a hook would abort the process."""
    errors, register = [], Tensor.register_hook
    backward = torch.autograd._engine_run_backward

    def caught(hook, gradient):
        try:
            return hook(gradient)
        except Exception as error:
            errors.append(error)

    def raising(*args, **kwargs):
        errors.clear()
        results = backward(*args, **kwargs)
        if errors:
            raise errors[0]
        return results

    Tensor.register_hook = lambda tensor, hook: register(tensor, partial(caught, hook))
    torch.autograd._engine_run_backward = raising


def _cast(values, dtype):
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def _imitate_autocast(library):
    def lowered(operator, *args, **kwargs):
        args = _cast(args, torch.get_autocast_dtype(NAME))
        with torch.autocast(NAME, enabled=False):
            return operator(*args, **kwargs)

    _kept.append(others := torch.library.Library("_", "IMPL"))
    others.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
    for name in _AUTOCAST:
        library.impl(name, partial(lowered, getattr(aten, name).default), f"Autocast{KEY}")


def _imitate_cudnn(library):
    """Its recurrent layers have no backward pass in eval mode, and autocast to float16."""

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def recurrent(operator, *args):
        with torch.autocast(NAME, enabled=False):
            results = torch._decomp.decomposition_table[operator](*args)
        packed = operator._overloadname == "data"
        state, training = args[1 + packed], args[6 + packed]
        # In PyTorch 2.11, the decomposition gives an LSTM's last state an axis too many.
        given = state if isinstance(state, list | tuple) else [state]
        results = results[0], *map(Tensor.view_as, results[1:], given)
        if not training and results[0].requires_grad:
            results[0].register_hook(refuse)
        return results

    def halved(operator, *args):
        if torch.is_grad_enabled():
            raise RuntimeError("Gradients in float16 would underflow")
        with torch.autocast(NAME, enabled=False):
            return operator(*_cast(args, torch.float16))

    for packet in aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu:
        for operator in packet.input, packet.data:
            for key in KEY, f"Autograd{KEY}":
                library.impl(operator, partial(recurrent, operator), key)
            library.impl(operator, partial(halved, operator), f"Autocast{KEY}")
