"""Unmodified timm architectures, one from each family, cut to 60% of their MACs.

The first few always run. `BAYESNAS_ALL_ARCHITECTURES=1` runs them all.
"""

import os

import pytest
import torch

from bayesnas.deploy.capture import capture
from bayesnas.graph.cost import count_macs
from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import cut_and_check, enliven, mask_within

timm = pytest.importorskip("timm")

SMALL = {"img_size": 64}
QUICK = {
    "mobilenetv3_small_050": {},
    "convnext_atto": {"depths": (1, 1, 2, 1)},
    "vit_tiny_patch16_224": SMALL | {"depth": 3},
    "swin_tiny_patch4_window7_224": SMALL
    | {"depths": (2, 2), "num_heads": (3, 6), "embed_dim": 24, "window_size": 4},
}
OTHERS = dict.fromkeys(["cait_xxs24_224", "levit_128s", "xcit_nano_12_p16_224"], SMALL) | {
    name: {}
    for name in (
        *("densenet121", "dla34", "dpn68", "edgenext_xx_small", "efficientnet_b0"),
        *("ese_vovnet19b_dw", "mobilevit_xxs", "regnety_002", "res2net50_48w_2s", "resnest14d"),
        *("resnet18", "resnext26ts", "rexnet_100", "skresnet18"),
    )
}
ARCHITECTURES = QUICK | (OTHERS if os.environ.get("BAYESNAS_ALL_ARCHITECTURES") else {})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_cut_to_a_budget_then_train_and_export(name):
    torch.manual_seed(0)
    inputs = torch.randn(3, 3, 64, 64)
    model = timm.create_model(name, num_classes=10, drop_rate=0.1, **ARCHITECTURES[name])
    network = Prunable(enliven(model, inputs), inputs)
    dense = count_macs(model, inputs)
    cut_and_check(model, network, mask_within(network, 0.6 * dense), inputs)
    assert 0.57 <= count_macs(network.model, inputs) / dense <= 0.6

    network.model.train()(inputs).sum().backward()
    assert all(parameter.grad is not None for parameter in network.model.parameters())
    exported = capture(network.model, inputs).module()
    torch.testing.assert_close(exported(inputs[:1]), network.model.eval()(inputs[:1]))
