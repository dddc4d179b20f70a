"""Found architectures as timm models."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import timm

from bayesnas.errors import UserError
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork
from bayesnas.predict.trained import TrainedRun

_OURS: set[str] = set()
# timm reads this of every module that registers a model, and adds the model's name to it.
__all__ = ["register"]


def register(name: str, source: Architecture | str | Path) -> None:
    """Let `timm.create_model(name)` build an architecture, or that of a file or a run folder.

    With the folder of a finished `bayesnas.train`, `pretrained=True` loads its weights.
    """
    if not name.isidentifier() or (timm.is_model(name) and name not in _OURS):
        raise UserError(f"{name!r} is taken by timm, or is not an identifier: pick another name.")
    architecture = source if isinstance(source, Architecture) else Architecture.load(source)
    if not isinstance(architecture, Architecture):
        raise UserError("Only networks of cells become timm models: use bayesnas.load for blocks.")
    has_weights = not isinstance(source, Architecture) and Path(source, "model.pt2").is_file()
    run = TrainedRun.load(Path(str(source))) if has_weights else None
    layout = architecture.network

    def create(
        pretrained: bool = False,
        num_classes: int = layout.classes,
        in_chans: int = layout.input_shape[0],
        drop_path_rate: float = 0.0,
        **others: Any,
    ) -> FoundNetwork:
        timms_own = ("pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")
        if unknown := [key for key, value in others.items() if value and key not in timms_own]:
            raise UserError(f"{name} does not take {unknown[0]}.")
        shape = (in_chans, *layout.input_shape[1:])
        if not pretrained:
            model = FoundNetwork(replace(architecture, network=replace(layout, input_shape=shape)))
        elif run is not None and shape == layout.input_shape:
            model = cast(FoundNetwork, run.network())
        else:
            raise UserError(f"{name} has no weights for {in_chans} channels: train it first.")
        if num_classes != layout.classes:
            model.reset_classifier(num_classes)
        model.drop_path = drop_path_rate
        config = {"architecture": name, "input_size": shape, "num_classes": num_classes}
        config |= {"crop_pct": 1.0, "interpolation": "bilinear", "classifier": "classifier"}
        if run is not None:
            config |= {"mean": tuple(run.mean), "std": tuple(run.std), "label_names": run.classes}
        vars(model).update(pretrained_cfg=config, default_cfg=config)
        return model

    create.__name__ = name
    timm.models.register_model(create)
    _OURS.add(name)
