import os

import pytest
import torch

from bayesnas.compress import Budget, compress
from bayesnas.errors import UserError
from tests.commands.cli import refusal
from tests.compress.own import network

OWN = "model=tests.compress.own"


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    state = network().state_dict()
    torch.save(network(outputs=7).state_dict(), folder / "seven.pt")
    torch.save({"weight": RunsCode()}, folder / "code.pt")
    torch.save([1, 2], folder / "list.pt")
    torch.save({name: tensor * torch.nan for name, tensor in state.items()}, folder / "nan.pt")
    (folder / "torn.safetensors").write_bytes(b"\x10" * 40)
    (folder / "text.pt").write_text("hello, these are no weights")
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=lenet", "model=lenet is unknown"),
        ("budget.latency=-1", "budget.latency=-1.0 is out of range"),
        ("sizes=[2]", "fractions between 0 and 1"),
        ("prior.conv=[filter]", "set lambda"),
        ("lambda=0.1", "set prior.conv or prior.linear"),
        ("preset=paper budget.macs=0.5", "drop one"),
        ("model=lenet5 lambda=0.1 prior.conv=[rows]", "prior.conv has rows, which is unknown"),
        ("model=lenet300 lambda=0.1 prior.conv=[row]", "no layer of the type"),
        ("model=lenet300 budget.macs=5", "allows 5, but the smallest network has 12"),
        ("model=lenet300 budget.latency=0.0001", "budget.latency allows"),
        ("model=lenet300 model.name=vgg11", "model.name goes with"),
        ("model=lenet300 model.mean=[0.5,0.5]", "a number for each of 1 channels"),
        ("model=resnet33", "resnet33 takes 1-D signals"),
        ("model=timm", "needs model.name"),
        ("model=timm model.name=resnet5O", "did you mean resnet50"),
        ("model=torchvision model.name=resnet19", "torchvision has no model resnet19"),
        ("model=run model.name=nowhere", "Cannot read nowhere"),
        ("model=no.such:module", "Cannot build no.such:module: ModuleNotFoundError"),
        ("model=builtins:dict", "gives a dict, not a torch.nn.Module"),
        (f"{OWN}:Moody", "cannot capture Moody"),
        (f"{OWN}:solid", "Nothing in this model can be cut (0: the model's output)"),
        (f"{OWN}:network model.arguments={{inputs:9}}", "does not fit inputs of shape"),
        (f"{OWN}:network model.arguments={{outputs:12}}", "12 outputs, but the data have 10"),
        (f"{OWN}:network model.weights=FILES/none.pt", "Cannot read"),
        (f"{OWN}:network model.weights=FILES/seven.pt", "3.weight is [7, 40], not [10, 40]"),
        ("model=lenet300 model.weights=FILES/seven.pt", "fc1.weight is missing"),
        (f"{OWN}:network model.weights=FILES/code.pt", "could run code"),
        (f"{OWN}:network model.weights=FILES/torn.safetensors", "is damaged"),
        (f"{OWN}:network model.weights=FILES/text.pt", "is damaged"),
        (f"{OWN}:network model.weights=FILES/list.pt", "is no state dict"),
        (f"{OWN}:network model.weights=FILES/nan.pt", "not finite"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    arguments, message, files, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    arguments = [part.replace("FILES", str(files)) for part in arguments.split()]
    assert message in refusal(capsys, "compress", "dataset=digits", *arguments)
    assert not list(tmp_path.iterdir())


def test_an_own_model_needs_a_data_set(capsys):
    assert "give dataset=NAME" in refusal(capsys, "compress", f"{OWN}:network")


def test_batches_without_a_length_are_refused(digits):
    with pytest.raises(UserError, match="must have a length"):
        compress(network(), iter(digits[0]), budget=Budget(macs=0.5))
