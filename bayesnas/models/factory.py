"""The networks that can be compressed, by name."""

import pkgutil
from difflib import get_close_matches
from functools import partial
from typing import Any

from torch import nn

from bayesnas.errors import UserError
from bayesnas.models import resnet
from bayesnas.models.blueprint import Blueprint, Shape, building
from bayesnas.models.hugging_face import image_blueprint
from bayesnas.models.known_classes import Names, imagenet_names
from bayesnas.models.lenet import lenet5, lenet300

IMAGENET_CLASSES = 1000
RESNET_AXES = {"resnet18": 2, "resnet20": 2, "resnet56": 2, "resnet33": 1}


def blueprint(
    kind: str, name: str | None, arguments: dict[str, Any], *, pretrained: bool, side: int | None
) -> Blueprint:
    """`side` replaces the image size that a library's model was made for."""
    if kind in ("timm", "torchvision", "own") and not name:
        raise UserError(f"model={kind} needs model.name.")
    if kind == "timm":
        return _timm(str(name), arguments, pretrained, side)
    if kind == "torchvision":
        return _torchvision(str(name), arguments, pretrained, side)
    if kind == "hf":
        return image_blueprint(name, arguments, pretrained, side)
    if kind == "own":
        return _own(str(name), arguments)
    if name:
        raise UserError("model.name goes with model=timm, torchvision, hf, own or run: add one.")

    def build(shape: Shape, classes: int) -> nn.Module:
        with building(kind):
            if kind not in RESNET_AXES:
                return {"lenet300": lenet300, "lenet5": lenet5}[kind](shape, classes, **arguments)
            if len(shape) != 1 + RESNET_AXES[kind]:
                wanted = "1-D signals" if RESNET_AXES[kind] == 1 else "images"
                raise UserError(f"{kind} takes {wanted}, but the samples are {list(shape)}.")
            return getattr(resnet, kind)(shape[0], classes, **arguments)

    return Blueprint(build)


def _timm(name: str, arguments: dict[str, Any], pretrained: bool, side: int | None) -> Blueprint:
    import timm

    _check_known("timm", name.partition(".")[0], timm.list_models())
    with building(name):
        usual: Any = timm.models.get_pretrained_cfg(name)

    def build(shape: Shape, classes: int) -> nn.Module:
        sized: dict[str, Any] = {"img_size": shape[1]} if usual.fixed_input_size and side else {}
        with building(name):
            return timm.create_model(name, pretrained, num_classes=classes, **sized | arguments)

    shape = (3, side, side) if side else tuple(usual.input_size)
    classes = usual.num_classes if pretrained else None
    framing = {
        "crop_pct": min(usual.crop_pct or 1.0, 1.0),
        "interpolation": "bilinear" if usual.interpolation == "bilinear" else "bicubic",
        "squash": usual.crop_mode == "squash",
    }

    def class_names() -> Names:
        return [[label] for label in usual.label_names or []] or imagenet_names(usual.num_classes)

    return Blueprint(build, shape, usual.mean, usual.std, classes, framing, class_names)


def _torchvision(
    name: str, arguments: dict[str, Any], pretrained: bool, side: int | None
) -> Blueprint:
    from torchvision import models

    _check_known("torchvision", name, models.list_models(models))
    weights = models.get_model_weights(name)["DEFAULT"]
    usual = weights.transforms()

    def build(shape: Shape, classes: int) -> nn.Module:
        with building(name):
            if not pretrained:
                return models.get_model(name, num_classes=classes, **arguments)
            model = models.get_model(name, weights=weights, **arguments)
            if classes == IMAGENET_CLASSES:
                return model
            # Only the heads differ between the two: take them from the untrained one.
            for path, head in models.get_model(
                name, num_classes=classes, **arguments
            ).named_modules():
                if isinstance(head, nn.Linear | nn.Conv2d) and (
                    head.weight.shape != model.get_parameter(f"{path}.weight").shape
                ):
                    model.set_submodule(path, head)
            return model

    side = side or usual.crop_size[0]
    trained_classes = IMAGENET_CLASSES if pretrained else None
    framing = {
        "crop_pct": min(usual.crop_size[0] / usual.resize_size[0], 1.0),
        "interpolation": "bilinear" if usual.interpolation.value == "bilinear" else "bicubic",
    }
    names = partial(imagenet_names, IMAGENET_CLASSES)
    return Blueprint(build, (3, side, side), usual.mean, usual.std, trained_classes, framing, names)


def _own(path: str, arguments: dict[str, Any]) -> Blueprint:
    def build(shape: Shape, classes: int) -> nn.Module:
        with building(path):
            model = pkgutil.resolve_name(path)(**arguments)
        if not isinstance(model, nn.Module):
            raise UserError(f"{path} gives a {type(model).__name__}, not a torch.nn.Module.")
        return model

    return Blueprint(build)


def _check_known(library: str, name: str, names: list[str]) -> None:
    if name not in names:
        close = get_close_matches(name, names, n=1)
        advice = f": did you mean {close[0]}?" if close else "."
        raise UserError(f"{library} has no model {name}{advice}")
