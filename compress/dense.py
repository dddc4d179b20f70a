"""Train the dense networks that the ResNet recipes start from, in the little that a CPU affords.

python compress/dense.py resnet18 runs/resnet18.safetensors
"""

import argparse
import json
from pathlib import Path

import timm
import torch
from torch.nn import functional

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.scores import held_out_scores
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.scoring import reported
from bayesnas.engine.trainer import Trainer
from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.models.resnet import resnet18, resnet33
from bayesnas.models.weights import weights_file
from bayesnas.runs.memory import reusing_memory
from bayesnas.settings import Training


@torch.no_grad()
def resnet18_from_imagenet():
    """timm's weights, with the stem's 7x7 kernels shrunk to 3x3 and a new head."""
    model, donor = resnet18(), timm.create_model("resnet18.a1_in1k", pretrained=True)
    offsets = (torch.arange(-3, 4)[:, None] / 2).clamp(-1, 1) - torch.arange(-1, 2)
    blend = (1 - offsets.abs()).clamp(min=0)
    donor.conv1.weight.data = blend.t() @ donor.conv1.weight @ blend
    donor.layer4[1].bn2.bias.zero_()  # or few features reach the head
    for ours, theirs in zip(list(model.parameters())[:-2], donor.parameters(), strict=False):
        # A norm follows each filter, so its scale only sets how fast it learns.
        ours.copy_(functional.normalize(theirs, dim=(1, 2, 3)) if theirs.dim() == 4 else theirs)
    return model


# The model, its data, the batch size, epochs and learning rate.
RECIPES = {
    "resnet18": (resnet18_from_imagenet, "cifar10", 64, 4, 0.02),
    "resnet33": (lambda: resnet33(dropout=0), "ecg", 16, 3, 0.01),
}


@reusing_memory()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    build, data, batch_size, epochs, lr = RECIPES[given.model]
    settings = Training(epochs, lr, seed=given.seed, precision="bf16-mixed")
    hardware = Hardware(settings)
    hardware.seed(given.seed)
    model, loaders = build(), make_loaders(load_dataset(Data(data)), batch_size, hardware, cutout=0)
    trainer = Trainer(model.to(hardware.device), loaders.train, settings, hardware)
    trainer.stage.context = substitutes_for(model, autocast=hardware.mixed)
    for epoch in range(1, epochs + 1):
        trainer.train(epoch * len(loaders.train))
        scores = reported(trainer.observer, trainer.step, trainer.evaluate(loaders.validation))
        print(f"epoch {epoch}{scores}", flush=True)
    given.file.parent.mkdir(parents=True, exist_ok=True)
    given.file.write_bytes(weights_file(model.state_dict()))
    print(json.dumps(held_out_scores(model, loaders._replace(test=None))))


if __name__ == "__main__":
    main()
