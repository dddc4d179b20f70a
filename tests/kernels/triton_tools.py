"""Check Triton kernels without a GPU.

    run_interpreted(check, case)  # `check(case)` launches kernels on CPU tensors
    compile_for_gpus(launch, case)  # compiles each kernel that it launches for sm_80 and sm_90

Triton fixes its mode when it is imported, so each mode has a worker process, which is reused.
The function must therefore be defined at a module's top level, and its arguments and result must
pickle. Its exceptions are raised again here. In both workers `uses_triton` is true on the CPU.
"""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import pytest

from bayesnas.kernels.backend import triton_is_installed

Result = TypeVar("Result")

# The shared memory that one block may use, in bytes, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
GRID_LIMITS = (2**31 - 1, 65535, 65535)

needs_triton = pytest.mark.skipif(not triton_is_installed(), reason="Triton is not installed")


class Launch(NamedTuple):
    kernel: str
    capability: int
    grid: tuple[int, ...]
    ptx: str


def run_interpreted(function: Callable[..., Result], *args: Any) -> Result:
    return _worker(_start_interpreter).submit(function, *args).result()


def compile_for_gpus(function: Callable[..., object], *args: Any) -> list[Launch]:
    """Call `function`, compiling each launch as Triton would specialise it, and running none.

    Fails unless something is launched, and every launch fits the card's grid and shared memory.
    """
    return _worker(_start_compiler).submit(_compile_launches, function, args).result()


@cache
def _worker(start: Callable[[], None]) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=start)


def _start_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"


def _start_compiler() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    # Triton compiles, while `uses_triton` reads the variable and accepts CPU tensors.
    triton.knobs.runtime.interpret = False
    _start_interpreter()


def _compile_launches(function: Callable[..., object], args: tuple[Any, ...]) -> list[Launch]:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    launches = []
    run = JITFunction.run

    def compile_only(kernel: Any, *values: Any, grid: Any, warmup: bool, **options: Any) -> None:
        if callable(grid):
            grid = grid(dict(zip(kernel.arg_names, values, strict=False)) | options)
        assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)), grid
        for capability, shared_memory in SHARED_MEMORY.items():
            card = SimpleNamespace(
                get_current_device=mock.Mock(return_value=capability),
                get_current_stream=mock.Mock(),
                get_current_target=mock.Mock(return_value=GPUTarget("cuda", capability, 32)),
            )
            driver.set_active(card)
            binary = run(kernel, *values, grid=grid, warmup=True, **options)
            assert binary.asm["cubin"] and binary.metadata.shared <= shared_memory
            launches.append(Launch(kernel.__name__, capability, tuple(grid), binary.asm["ptx"]))

    with mock.patch.object(JITFunction, "run", compile_only):
        function(*args)
    assert launches, "no Triton kernel was launched"
    return launches
