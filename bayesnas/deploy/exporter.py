"""From a model and batches to a file that has been run and scored."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bayesnas.deploy.comparison import compare, has_logits
from bayesnas.deploy.floating import Built, build
from bayesnas.deploy.formats import check_format
from bayesnas.deploy.portable import on_cpu, plain_layers, portable
from bayesnas.deploy.result import ExportResult
from bayesnas.deploy.runtime import OnnxModule
from bayesnas.errors import UserError
from bayesnas.graph.latency import milliseconds
from bayesnas.modules import check_module
from bayesnas.task import Batch, Batches, Loss, Task, task_for
from bayesnas.task.batch import check_batches

NOTICEABLE_MS = 0.5
PIECE = 8  # samples that run at once, so that memory does not grow with the loader's batches


def export(
    model: nn.Module, batches: Batches, path: str | os.PathLike[str], **keywords: Any
) -> ExportResult:
    """Write `model` to `path`, which ends in `.onnx` or `.pt2`. The keywords are `export_bytes`'s.

    print(export(model, loader, "small.onnx", quantize="int8"))
    """
    known = signature(export_bytes).parameters
    for name in keywords.keys() - known.keys():
        close = "".join(f": did you mean {x}?" for x in get_close_matches(name, known, n=1))
        raise UserError(f"{name} is not a keyword{close or '.'}")
    file = Path(path).expanduser()
    if not file.parent.is_dir() or file.is_dir():
        cause = "it is a folder" if file.is_dir() else f"there is no folder {file.parent}"
        raise UserError(f"Cannot write {file}: {cause}.")
    content, result = export_bytes(model, batches, file.suffix[1:].lower(), **keywords)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(file)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)
    return result


def export_bytes(
    model: nn.Module,
    batches: Batches,
    format: str,
    *,
    quantize: str | None = None,
    validation: Batches | None = None,
    loss: Loss = None,
    classes: Sequence[str] | None = None,
    about: Mapping[str, Any] | None = None,
    any_size: bool = True,
    samples: int = 128,
    tolerance: float = 0.03,
) -> tuple[bytes, ExportResult]:
    """The content of a file in the `format` "onnx" or "pt2", and what running it showed.

    The first `samples` of `batches` calibrate int8, and score the file unless `validation` is
    given. Layers stay in floating point until the divergence there is within `tolerance`.
    `classes` and `about` are stored as JSON. Without `any_size`, only the batch size is dynamic.
    """
    check_format(format, quantize)
    check_module(model)
    check_batches(batches, "batches")
    if validation is not None:
        check_batches(validation, "validation batches")
    if not (samples >= 1 and tolerance > 0):
        raise UserError(f"samples={samples} and tolerance={tolerance} must both be above 0.")
    about = _described(model, classes, about)

    with torch.random.fork_rng([]), plain_layers():
        model = portable(model)
        task, loaded = _read(model, batches, loss)
        scoring, held_out = (task, None) if validation is None else _read(model, validation, loss)
        if classes is not None and task.classes not in (None, len(classes)):
            raise UserError(
                f"classes has {len(classes)} names, but the model has {task.classes} classes."
            )
        first = next(loaded)
        lone = "logits" if has_logits(task) or "classes" in about else "outputs"
        call = task.for_inference(first)
        built = build(model, call, format, about, any_size=any_size, lone_output=lone)
        drawn = list(_pieces(chain([first], loaded), built, task, samples))
        content, file = built.content, built.module
        float_layers: list[str] = []
        if quantize:
            from bayesnas.deploy.harm import harmless_int8

            int8, float_layers = harmless_int8(built, drawn, task, tolerance)
            if int8 is None:
                quantize = None
                built.notes.append("No layer can be int8 within the tolerance.")
            else:
                content, file = int8, OnnxModule(int8)
                built.notes += _if_slower(file, built.module, task.for_inference(drawn[0]))
        scored = drawn if held_out is None else _pieces(held_out, built, scoring, float("inf"))
        found = compare(file, model, scored, scoring)
    if quantize and found.divergence > tolerance:
        built.notes.append(
            "int8 harms these samples more than those that calibrated it: "
            "give more samples, or a lower tolerance."
        )
    return content, ExportResult(
        format,
        quantize,
        len(content),
        built.inputs,
        built.outputs,
        *found,
        float_layers=float_layers,
        notes=built.notes,
    )


def _if_slower(int8: nn.Module, in_float: nn.Module, call: Batch) -> list[str]:
    after, before = milliseconds([int8, in_float], call)
    if after < before + NOTICEABLE_MS:
        return []
    return [f"int8 is slower here: {after:.1f} ms a batch, against {before:.1f} in floating point."]


def _described(
    model: nn.Module, classes: Sequence[str] | None, about: Mapping[str, Any] | None
) -> dict[str, Any]:
    # Every Hugging Face config has two labels, whether or not its model classifies.
    if classes is None and any(x in type(model).__name__ for x in ("Classif", "Segment")):
        labels = getattr(getattr(model, "config", None), "id2label", None)
        classes = [labels[index] for index in sorted(labels)] if labels else None
    named = {} if classes is None else {"classes": [str(name) for name in classes]}
    try:
        return json.loads(json.dumps({**named, **(about or {})}))
    except TypeError as error:
        raise UserError(f"about must be a dict that JSON can hold: {error}.") from error


def _read(model: nn.Module, batches: Batches, loss: Loss) -> tuple[Task, Iterator[Batch]]:
    first = next(rest := iter(batches))
    task = replace(task_for(model, first, loss), contiguous=False)
    return task, (task.load(raw).map(on_cpu) for raw in chain([first], rest))


def _pieces(batches: Iterable[Batch], built: Built, task: Task, most: float) -> Iterator[Batch]:
    """Of the batches that have the shapes which the file takes."""
    splits = any("batch" in shape for shape in built.inputs.values())
    count = skipped = 0
    for batch in batches:
        if not built.fits(task.for_inference(batch)):
            skipped += 1
            continue
        rows = range(int(min(batch.samples, most - count)))
        starts = rows[::PIECE]
        yield from (batch.take(rows[i : i + PIECE]) for i in starts) if splits else [batch]
        if (count := count + batch.samples) >= most:
            break
    if not count:
        raise UserError(f"No validation batch has the shapes that the file takes: {built.inputs}.")
    if skipped:
        built.notes.append(
            f"Batches of shapes that the file does not take were left out: {skipped}."
        )
