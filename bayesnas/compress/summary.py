"""The verdict and the before-and-after tables of a compression."""

import shlex
from functools import partial

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.drawing import draw_trade_off
from bayesnas.compress.shipping import PRETRAINED
from bayesnas.data.metrics import MAIN, MEASURES
from bayesnas.runs.execute import Result
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.uncertainty.summary import with_calibration

Rows = list[list[str]]
ERRORS = {
    "pt2_error": "no model.pt2",
    "onnx_error": "no model.onnx",
    "dense_onnx_error": "no dense ONNX file to compare with",
}
USES = {
    "class": "classify files",
    "labels": "label files",
    "values": "predict values for files",
    "masks": "segment images",
    "tokens": "continue each line of a file",
}


def summarise(folder: RunFolder, settings: CompressCommand, result: Result) -> Summary:
    main = MAIN[result.get("predicts", "class")]
    facts = {"network": f"{result['params']:,} parameters, {result['macs']:,} MACs"}
    facts |= result.get("start", {})
    if result["zeros"]:
        facts["zeros"] = f"{result['zeros']:,} of those parameters; they save no bytes and no time"
    if "onnx" in result:
        facts["model.onnx"] = _onnx_facts(result["onnx"])
    facts |= {name: result[key] for key, name in ERRORS.items() if key in result}
    summary = Summary(facts, usage(folder, result), verdict=_verdict(result, main))
    summary.tables["before and after"] = _comparison(result, main, settings.latency_batch)
    if result["sizes"]:
        summary.tables["other sizes, without fine-tuning"] = _sizes(result["sizes"], main)
    # People choose a size by this picture, so it shows the test data only if there are no others.
    if key := next((x for x in (f"validation_{main}", f"test_{main}") if x in result), None):
        label = _shown(key)[0]
        summary.figures["score against size and latency"] = partial(
            draw_trade_off, result, key, label
        )
    summary.layers["layers"] = _widths(result)
    return with_calibration(summary, result)


def _verdict(result: Result, main: str) -> list[str]:
    dense, lines, (name, form) = result["dense"], [], MEASURES[main]
    file, dense_file = result.get("onnx", {}), dense.get("onnx", {})
    if (key := f"test_{main}") in result:
        scores = f"{dense[key]:{form}} before, {result[key]:{form}} after"
        scores += f", {file[key]:{form}} in model.onnx" if key in file else ""
        basis = f", on {result['samples']['test']:,} samples" if "samples" in result else ""
        lines.append(f"Test {name}: {scores}{basis}.")
    params, macs = (result[key] / dense[key] for key in ("params", "macs"))
    lines.append(
        f"Size: {dense['params']:,} parameters before, {result['params']:,} after, "
        f"which is {params:.1%}, with {macs:.1%} of the MACs."
    )
    lines.append(f"Speed in PyTorch: {_speed(dense, result)}.")
    if dense_file:
        precisions = " before, ".join(dict.fromkeys(map(_precision, (dense_file, file))))
        lines.append(f"Speed in onnxruntime ({precisions}): {_speed(dense_file, file)}.")
    return lines


def _speed(before: Result, after: Result) -> str:
    first, second = before["latency_ms"], after["latency_ms"]
    return f"{_ms(first)} ms before, {_ms(second)} ms after, {first / second:.2f} times as fast"


def _ms(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def _precision(file: Result) -> str:
    return file["quantize"] or "float32"


def _shown(key: str) -> tuple[str, str]:
    """The name and the format of a score such as `test_mean_iou`."""
    split, _, measure = key.partition("_")
    return f"{split} {MEASURES[measure].name}", MEASURES[measure].form


def _comparison(result: Result, main: str, batch: int) -> Rows:
    dense, rows = result["dense"], [["", "dense", "compressed", "share"]]
    shape = " x ".join(map(str, result.get("timed_shape", [batch])))
    scores = [f"validation_{main}", *(f"test_{measure}" for measure in MEASURES)]

    def add(name: str, before: Result, after: Result, key: str, form: str) -> None:
        if key in after:
            share = f"{after[key] / before[key]:.2%}" if key in before and key not in scores else ""
            first = format(before[key], form) if key in before else ""
            rows.append([name, first, format(after[key], form), share])

    for key in scores:
        add(_shown(key)[0], dense, result, key, _shown(key)[1])
    for key, name in {"params": "parameters", "macs": "MACs", "bytes": "bytes"}.items():
        add(name, dense, result, key, ",")
    add(f"ms for a batch of {shape}", dense, result, "latency_ms", ",.3f")
    if file := result.get("onnx"):
        lead, dense_file = f"ONNX, {_precision(file)}", dense.get("onnx", {})
        for key in f"validation_{main}", f"test_{main}":
            add(f"{lead}: {_shown(key)[0]}", dense_file, file, key, _shown(key)[1])
        add(f"{lead}: bytes", dense_file, file, "bytes", ",")
        add(f"{lead}: ms for that batch", dense_file, file, "latency_ms", ",.3f")
    return rows


def _sizes(sizes: list[Result], main: str) -> Rows:
    columns = {"file": ("file", ""), "params": ("parameters", ","), "macs": ("MACs", ",")}
    columns |= {"latency_ms": ("ms", ",.3f")}
    columns |= {key: _shown(key) for key in (f"validation_{main}", f"test_{main}")}
    columns = {key: shown for key, shown in columns.items() if key in sizes[0]}
    rows = [[format(size[key], form) for key, (_, form) in columns.items()] for size in sizes]
    return [[name for name, _ in columns.values()], *rows]


def _widths(result: Result) -> Rows:
    dense, why = result["dense"]["widths"], result["left_whole"]
    rows = [
        [name, str(dense[name]), str(width or "removed"), why.get(name, "")]
        for name, width in result["widths"].items()
    ]
    return [["layer", "dense", "compressed", "left whole, because"], *rows]


def _onnx_facts(file: Result) -> str:
    inputs = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in file["inputs"].items())
    parts = [f"It takes {', '.join(inputs)}."]
    if layers := file["float_layers"]:
        parts.append(f"Layers that int8 harms stay in floating point: {len(layers)}.")
    return " ".join([*parts, *file["notes"]])


def usage(folder: RunFolder, result: Result, dense: str = "dense") -> str:
    """`dense` is the code for an instance to load the weights into."""
    path, predicts = folder.path, result.get("predicts", "class")
    files = "files=PATH out=NEW_FOLDER" if predicts == "masks" else "files=PATH"
    lines = [
        f"Next, {USES[predicts]}:",
        f"  python -m bayesnas.predict {shlex.quote(f'run={path}')} {files}",
    ]
    if "pt2_error" not in result:
        lines.append("Or use it anywhere that has PyTorch:")
        lines.append(f"  model = torch.export.load({str(path / 'model.pt2')!r}).module()")
    if (path / PRETRAINED).is_dir():
        lines.append(f"Or give {str(path / PRETRAINED)!r} to from_pretrained.")
    if "predicts" in result:  # older runs have no saved form
        lines.append("Or train on, with an instance of its class:")
        lines.append(f"  model = bayesnas.load({str(path)!r}, {dense})")
    return "\n".join(lines)
