"""The before-and-after tables of a compression."""

import shlex
from collections.abc import Sequence

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.runs.execute import Result
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.uncertainty.summary import with_calibration

SCORES = {
    "validation_accuracy": ("validation accuracy", ".2%"),
    "test_accuracy": ("test accuracy", ".2%"),
    "test_balanced_accuracy": ("test, mean over classes", ".2%"),
    "test_f1": ("test F1", ".3f"),
}


def summarise(folder: RunFolder, settings: CompressCommand, result: Result) -> Summary:
    dense = result["dense"]
    widths = [
        [
            name,
            str(dense["widths"][name]),
            str(width or "removed"),
            result["left_whole"].get(name, ""),
        ]
        for name, width in result["widths"].items()
    ]
    tables: dict[str, Sequence[Sequence[str]]] = {
        "widths": [["layer", "dense", "compressed", "left whole, because"], *widths]
    }
    if result["sizes"]:
        tables["on the way, without fine-tuning"] = _sizes(result["sizes"])
    tables["before and after"] = _comparison(result, settings.latency_batch)
    facts = {"network": f"{result['params']:,} parameters, {result['macs']:,} MACs"}
    facts |= result.get("start", {})
    if result["zeros"]:
        facts["zeros"] = f"{result['zeros']:,} of those parameters; they save no bytes and no time"
    if "onnx_error" in result:
        facts["no model.onnx"] = result["onnx_error"]
    usage = (
        "Next, classify files:\n"
        f"  python -m bayesnas.predict {shlex.quote(f'run={folder.path}')} files=PATH\n"
        "Or use it anywhere that has PyTorch:\n"
        f"  model = torch.export.load({str(folder.path / 'model.pt2')!r}).module()"
    )
    return with_calibration(Summary(facts, usage, tables), result)


def _comparison(result: Result, batch: int) -> list[list[str]]:
    costs = {
        "params": ("parameters", ","),
        "macs": ("MACs", ","),
        "bytes": ("bytes", ","),
        "latency_ms": (f"ms for {batch} samples", ".3f"),
    }
    rows = [["", "dense", "compressed", "share"]]
    for key, (name, form) in (SCORES | costs).items():
        if key in result:
            before, after = result["dense"][key], result[key]
            share = f"{after / before:.2%}" if key in costs else ""
            rows.append([name, format(before, form), format(after, form), share])
    return rows


def _sizes(sizes: list[Result]) -> list[list[str]]:
    scores = {key: shown for key, shown in SCORES.items() if key in sizes[0]}
    columns = {"file": ("file", ""), "params": ("parameters", ","), "macs": ("MACs", ",")} | scores
    rows = [[format(size[key], form) for key, (_, form) in columns.items()] for size in sizes]
    return [[name for name, _ in columns.values()], *rows]
