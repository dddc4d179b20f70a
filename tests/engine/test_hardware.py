"""Choosing a device and parting from other ranks, with CUDA and NCCL imitated."""

import subprocess
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import bayesnas
from bayesnas.compress import Budget, compress
from bayesnas.data.stream import cpus_of_a_rank
from bayesnas.devices import switched
from bayesnas.engine import hardware, ranks
from bayesnas.engine.hardware import Hardware
from bayesnas.errors import Stopped, UserError
from bayesnas.graph.precision import readable_switches
from bayesnas.settings import Training

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would work")


def small_task():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2))
    return model, [(torch.randn(32, 3), torch.randint(2, (32,)))]


@without_a_gpu
def test_a_gpu_that_is_visible_but_unusable_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with mock.patch.object(torch.cuda, "get_rng_state", side_effect=RuntimeError("old driver")):
        result = compress(*small_task(), budget=Budget(macs=0.5), epochs=0, device="cpu")
    assert result.macs < result.dense.macs
    with pytest.warns(UserWarning, match="Running on the CPU"):
        assert Hardware(Training()).device.type == "cpu"
    with pytest.raises(UserError, match="The GPU cannot be used"):
        Hardware(Training(device="cuda"))


def test_a_model_stays_on_its_own_gpu_and_the_current_one_is_not_changed(monkeypatch):
    second, model = torch.device("cuda:1"), nn.Linear(1, 1)
    model.parameters = lambda: [SimpleNamespace(is_cuda=True, device=second)]
    monkeypatch.setattr(torch, "ones", lambda size, device: SimpleNamespace(device=device))
    with mock.patch("torch.cuda") as cuda:
        cuda.device_count.return_value, cuda.get_device_capability.return_value = 2, (9, 0)
        found = Hardware(Training(), model)
        with mock.patch("torch.default_generator"):
            found.seed(3)
    assert (found.device, found.mixed) == (second, True)
    cuda.set_device.assert_not_called()
    cuda.default_generators.__getitem__.assert_called_once_with(1)


def test_cudnn_is_tuned_only_for_long_training_on_shapes_that_repeat():
    found, tuned = Hardware(Training(device="cpu")), []
    found.on_gpu = True
    with found.tuned_for([torch.empty(8)], 10):
        assert not torch.backends.cudnn.benchmark
    for size in [8, 8, 3, 8, *range(10, 10 + hardware.MOST_TUNED_SHAPES)]:
        with found.tuned_for([torch.empty(size)], 10**6):
            tuned.append(torch.backends.cudnn.benchmark)
        assert not torch.backends.cudnn.benchmark
    assert tuned == [True] * (len(tuned) - 2) + [False] * 2


@pytest.mark.parametrize(
    ("error", "order"),
    [
        (None, ["destroy_process_group", "wait"]),
        (Stopped, ["destroy_process_group", "wait"]),
        (UserError, ["_abort_process_group", "wait", "kill"]),
    ],
)
def test_nccl_disconnects_before_the_children_end(error, order):
    calls = mock.Mock()
    calls.is_initialized, calls.get_backend = lambda: True, lambda: "nccl"
    if error is UserError:
        calls.child.wait.side_effect = subprocess.TimeoutExpired("child", 0)
    with mock.patch.multiple(ranks, Fabric=mock.DEFAULT, atexit=mock.DEFAULT, distributed=calls):
        launched = ranks.Ranks("cuda", 2)
        launched.fabric.strategy.launcher.procs = [calls.child]
        with suppress(Stopped, UserError), launched.noting_failure():
            if error:
                raise error
        ranks.atexit.register.call_args.args[0]()
    assert [name.rpartition(".")[2] for name, *_ in calls.mock_calls] == order
    assert callable(torch.distributed.distributed_c10d._abort_process_group)


def test_the_newer_precision_switches_break_nothing(tmp_path):
    switches = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]
    with switched(switches[:1], "tf32"), switched(switches[1:], "ieee"):
        with readable_switches():
            assert torch.get_float32_matmul_precision() == "highest"  # as Fabric reads it
        bayesnas.export(*small_task(), tmp_path / "model.pt2")
        assert [switch.fp32_precision for switch in switches] == ["tf32", "ieee"]


def test_decoding_keeps_to_the_cpus_that_the_job_was_given(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {3, 4}, raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert cpus_of_a_rank() == 1
