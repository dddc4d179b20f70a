"""Save a model, without putting at risk what the folder holds."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors
from torch import nn

from bayesnas.errors import UserError, first_line
from bayesnas.models.choice import Choice
from bayesnas.modules import check_module
from bayesnas.saving.manifest import PLAN_FILE, Manifest, as_folder, is_saved_plan
from bayesnas.saving.tensors import (
    WEIGHTS_FILE,
    has_saved_tensors,
    state_of,
    ties_in,
    write_tensors,
)
from bayesnas.surgery.plan import Plan


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write `plan.json` and `weights.safetensors` into `folder`, for `load`.

    They replace an earlier save, once both are complete. No other file is ever replaced.
    """
    check_module(model)
    model = _unwrapped(model)
    state, folder = state_of(model), as_folder(folder)
    # Buffers outside the state dict too: they may be random, or have been cast since.
    tensors = state | dict(model.named_buffers(remove_duplicate=False))
    modules = dict(model.named_modules())
    manifest = Manifest(
        type(model).__name__,
        Plan.within(model),
        choices={path: list(x.candidates) for path, x in modules.items() if isinstance(x, Choice)},
        tied=ties_in(tensors),
        transient=[name for name in tensors if name not in state],
        frozen=[name for name, x in model.named_parameters() if not x.requires_grad],
        training=[path for path, module in modules.items() if module.training],
    )
    distinct = {name: x for name, x in tensors.items() if name not in manifest.tied}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_replaceable(folder)
        with TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            weights, plan = Path(scratch, WEIGHTS_FILE), Path(scratch, PLAN_FILE)
            plan.write_text(manifest.to_json(), "utf-8")
            write_tensors(weights, distinct, manifest.checksum())
            shutil.copymode(plan, weights)  # safetensors lets only the owner read
            _put_in_place(plan, weights, folder)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Cannot save to {folder}: {cause}.") from error


def _unwrapped(model: nn.Module) -> nn.Module:
    """`load` is given a bare model, whose names lack these wrappers' prefixes."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _put_in_place(plan: Path, weights: Path, folder: Path) -> None:
    """Both or neither: the earlier weights are of no use without the earlier plan."""
    for file in plan, weights:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    target, earlier = folder / PLAN_FILE, plan.with_suffix(".earlier")
    if target.exists():
        shutil.copy(target, earlier)
    try:
        plan.replace(target)
        weights.replace(folder / WEIGHTS_FILE)
    finally:
        if weights.exists() and earlier.exists():
            earlier.replace(target)


def _check_replaceable(folder: Path) -> None:
    plan, weights = folder / PLAN_FILE, folder / WEIGHTS_FILE
    for file, ours in (plan, is_saved_plan), (weights, has_saved_tensors):
        if file.exists() and not ours(file):
            raise UserError(
                f"{file} is damaged, or bayesnas.save did not write it: "
                "delete it, or save to another folder."
            )
