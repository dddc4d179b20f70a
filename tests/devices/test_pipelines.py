"""Every pipeline on a second device, which refuses mixed operands and counts the host's waits."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import bayesnas
from bayesnas.compress import Budget, Priors, compress
from bayesnas.curvature import hessian_diagonal
from bayesnas.modules import copy_model, named_tensors
from bayesnas.search import Choice, Network, search, space
from bayesnas.train import train
from bayesnas.uncertainty import laplace
from tests.commands.cli import TINY_COMPRESS, command
from tests.devices import stand_in
from tests.devices.harness import GPU, on_stand_in, steps_that_never_wait

SHORT = {"epochs": 2, "cycles": 2, "curvature_samples": 16}
OPERATIONS = ["dil_conv_3x3", "avg_pool_3x3", "skip_connect"]


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(6, 7, 1), nn.ReLU(), nn.Conv2d(7, 6, 3, padding=1))
        self.pool, self.head = nn.AvgPool2d(3, 2, 1), nn.Linear(24, 3)

    def forward(self, x):
        x = self.stem(x + torch.arange(4, device=x.device) / 4)  # a tensor that the model makes
        return self.head(self.pool(x + self.branch(x)).flatten(1))


class Recurrent(nn.Module):
    def __init__(self, packs=False):
        super().__init__()
        self.first, self.lstm, self.head = nn.Linear(4, 6), nn.LSTM(6, 7), nn.Linear(7, 3)
        self.packs = packs

    def forward(self, x):
        x = self.first(x[:, 0]).transpose(0, 1)
        x = pack_padded_sequence(x, [len(x)] * x.shape[1]) if self.packs else x
        return self.head(self.lstm(x)[1][0][0])


def images(network):
    inputs = torch.randn(64, 2, 4, 4)
    labels = inputs[:, 0, 3, :3].argmax(1)
    model = trained(network(), lambda model: functional.cross_entropy(model(inputs), labels))
    return model, list(zip(inputs.split(16), labels.split(16), strict=True))


def texts():
    import transformers as hf

    sizes = {"n_embd": 8, "n_inner": 16, "n_layer": 1, "n_head": 2, "n_positions": 6}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, bos_token_id=0, eos_token_id=0, **sizes))
    tokens = (torch.randint(9, (64, 1)) + torch.arange(6)) % 9
    model = trained(model, lambda model: model(tokens, labels=tokens).loss)
    return model, [{"input_ids": x, "labels": x} for x in tokens.split(16)]


def trained(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(20):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def task(case):
    torch.manual_seed(0)
    networks = {"cnn": Convolutional, "lstm": Recurrent, "packed": partial(Recurrent, packs=True)}
    return texts() if case == "gpt2" else images(networks[case])


def devices_of(model):
    return {str(tensor.device) for tensor in named_tensors(model).values()}


def the_stand_in_is_as_strict_as_cuda():
    here, there = torch.ones(3), torch.ones(3, device=GPU)
    for mixing in (here.add, here.dot, lambda x: torch.cat([here, x]), lambda x: here[x.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixing(there)
    waiting = [there.sum().item, there.tolist, there.nonzero, there.cpu, partial(here.to, GPU)]
    waiting += [lambda: there[there > 0], lambda: there[[0, 1]], lambda: there.new_tensor([1])]
    for call in waiting:
        with stand_in.counting() as counts:
            call()
        assert counts.waits
    with stand_in.counting() as counts:
        total = there[1:] * here.sum() + here.to(GPU, non_blocking=True)[1:]
    assert (counts.launches.total(), counts.waits, total.tolist()) == (3, {}, [4, 4])


def one_shot_compression_equals_the_cpus(case):
    model, batches = task(case)
    wanted, found = (
        compress(model, batches, budget=Budget(macs=0.8), epochs=0, device=device, precision="32")
        for device in ("cpu", "cuda")
    )
    assert devices_of(found.model) == devices_of(found.dense.model) == {"cpu"}
    assert found.macs == wanted.macs < found.dense.macs
    assert_close(found.model.state_dict(), wanted.model.state_dict(), rtol=1e-2, atol=1e-3)


def compression_trains_without_waiting(case, options):
    model, batches = task(case)
    size = {} if "lambda_" in options else {"budget": Budget(macs=0.8)}
    with steps_that_never_wait():
        result = compress(model.to(GPU), batches, **SHORT | size | options)
    assert devices_of(result.model) == {GPU}


def a_drop_or_a_latency_is_met():
    model, batches = task("cnn")
    within = compress(model, batches, budget=Budget(drop=0.2), validation=batches, **SHORT)
    assert within.macs < within.dense.macs and within.score >= within.dense.score - 0.201
    with mock.patch("bayesnas.graph.latency.LEAST_SECONDS", 0):  # a budget that any machine meets
        timed = compress(model, batches, budget=Budget(latency=1e6), epochs=0, cycles=1)
    assert devices_of(timed.model) == {"cpu"}


def a_result_is_saved_and_exported_for_any_device(folder):
    model, batches = task("cnn")
    small = compress(model.to(GPU), batches, budget=Budget(macs=0.6), epochs=0).model
    inputs = batches[0][0]
    wanted = small(inputs.to(GPU)).cpu()
    bayesnas.save(small, folder / "small")
    for device in ("cpu", GPU):
        loaded = bayesnas.load(folder / "small", Convolutional().to(device)).eval()
        assert_close(loaded(inputs.to(device)).cpu(), wanted)
    placed = [(x.to(GPU), y.to(GPU)) for x, y in batches]
    bayesnas.export(small, placed, folder / "small.pt2", any_size=False)
    assert devices_of(small) == {GPU}
    assert_close(torch.export.load(folder / "small.pt2").module()(inputs), wanted)


def a_posterior_equals_the_cpus(case, covariance):
    model, batches = task(case)
    wanted, found = (
        laplace(own, batches, batches[:1], covariance=covariance, draws=2, scale=1.0)
        for own in (model, copy_model(model).to(GPU))
    )
    assert_close(found.variances, wanted.variances, check_device=False, rtol=1e-2, atol=1e-6)
    assert found.scores(batches[:1]) == pytest.approx(wanted.scores(batches[:1]), rel=1e-2)


def a_posterior_needs_no_float64():
    """As on Apple's GPUs."""
    torch.manual_seed(0)
    model, batches = nn.Linear(3, 2).to(GPU), [(torch.randn(8, 3), torch.rand(8, 2))]
    with stand_in.without_float64():
        for loss in ("mse", "bce"):
            assert laplace(model, batches, batches, loss=loss, draws=2).scores(batches)


def a_custom_loss_has_curvature_through_cudnns_layers():
    model, batches = task("packed")
    measure = partial(hessian_diagonal, batches=[(batches[0][0][:2], torch.ones(2, 3))])
    wanted = measure(model, loss=nn.L1Loss())
    assert_close(measure(model.to(GPU), loss=nn.L1Loss()), wanted, check_device=False)


def searches_and_training_never_wait():
    _, batches = task("cnn")
    layer = Choice({str(k): nn.Conv2d(2, 3, k, padding=k // 2) for k in (1, 3)})
    own = nn.Sequential(layer, nn.ReLU(), nn.Flatten(), nn.Linear(48, 3))
    cells = space("darts", (2, 4, 4), 3, cells=3, channels=4, nodes=1, operations=OPERATIONS)
    with steps_that_never_wait():
        chosen = search(own, batches, **SHORT)
        found = search(cells, batches, network=Network(3, 4), budget=Budget(params=0.7), **SHORT)
        final = train(found.architecture, batches, epochs=1)
    assert devices_of(chosen.model) == devices_of(found.model) == {"cpu"}
    assert devices_of(final.model) == {"cpu"}


def a_chain_of_blocks_is_searched_and_trained_without_waiting():
    _, batches = task("cnn")
    with steps_that_never_wait():
        found = search(space("blocks", (2, 4, 4), 3), batches, budget=Budget(macs=5000), **SHORT)
        final = train(found.architecture, batches, epochs=1)
    assert found.macs <= 5000 and devices_of(found.model) == devices_of(final.model) == {"cpu"}


def a_command_never_waits(folder):
    options = "cycles=1", "dense.epochs=6", "calibration=2", f"out={folder}"
    with steps_that_never_wait():
        assert command("compress", *TINY_COMPRESS, *options) == 0
    assert "calibration" in json.loads((folder / "result.json").read_text())
    assert torch.export.load(folder / "model.pt2").module()(torch.zeros(1, 1, 8, 8)).is_cpu


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (the_stand_in_is_as_strict_as_cuda, ()),
        *((one_shot_compression_equals_the_cpus, (case,)) for case in ("cnn", "lstm", "gpt2")),
        (compression_trains_without_waiting, ("cnn", {"noise": 0.1, "gate_lr": 0.1})),
        (compression_trains_without_waiting, ("lstm", {})),
        (compression_trains_without_waiting, ("gpt2", {})),
        (
            compression_trains_without_waiting,
            ("cnn", {"lambda_": 0.1, "prior": Priors(conv=["filter"])}),
        ),
        (a_drop_or_a_latency_is_met, ()),
        (a_posterior_equals_the_cpus, ("cnn", "kronecker")),
        (a_posterior_equals_the_cpus, ("lstm", "kronecker")),
        (a_posterior_equals_the_cpus, ("cnn", "diagonal")),
        (a_posterior_needs_no_float64, ()),
        (a_custom_loss_has_curvature_through_cudnns_layers, ()),
        (searches_and_training_never_wait, ()),
        (a_chain_of_blocks_is_searched_and_trained_without_waiting, ()),
    ],
)
def test_on_a_second_device(check, arguments):
    on_stand_in(check, *arguments)


@pytest.mark.parametrize(
    "check", [a_result_is_saved_and_exported_for_any_device, a_command_never_waits]
)
def test_files_from_a_second_device(check, tmp_path):
    on_stand_in(check, tmp_path)
