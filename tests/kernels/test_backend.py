from subprocess import CalledProcessError
from unittest import mock

import pytest

from bayesnas.kernels.backend import _can_launch
from tests.kernels.triton_tools import needs_triton


def can_launch(**target):
    with mock.patch("torch.cuda.device"), mock.patch("triton.runtime.driver") as driver:
        driver.active.get_current_target = mock.Mock(**target)
        return _can_launch.__wrapped__(0)


@needs_triton
def test_triton_is_used_only_where_its_launcher_builds_and_the_gpu_is_recent():
    assert can_launch(return_value=mock.Mock(backend="cuda", arch=90))
    assert can_launch(return_value=mock.Mock(backend="hip", arch="gfx942"))
    for cause, target in {
        "gcc": {"side_effect": CalledProcessError(1, "gcc")},  # as without Python.h
        "libcuda.so cannot": {"side_effect": AssertionError("libcuda.so cannot found!")},
        "Ampere": {"return_value": mock.Mock(backend="cuda", arch=75)},
    }.items():
        with pytest.warns(UserWarning, match=f"but: .*{cause}"):
            assert not can_launch(**target)
