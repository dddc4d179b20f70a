"""What a run that ends with a chain of blocks says of itself."""

from bayesnas.compress.summary import ERRORS, usage
from bayesnas.data.metrics import MAIN, MEASURES
from bayesnas.runs.execute import Result
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.train.block_run import RIVAL
from bayesnas.uncertainty.summary import with_calibration

OTHER = {"searched": "plain", "plain": "searched"}


def summarise_blocks(folder: RunFolder, result: Result) -> Summary:
    """After a search, `kept` says which network is the result."""
    main, kept = MAIN[result["predicts"]], result.get("kept", "trained")
    networks = {kept: result} | ({OTHER[kept]: result[RIVAL]} if RIVAL in result else {})
    (name, form), verdict = MEASURES[main], []
    for split in "validation", "test":
        if (key := f"{split}_{main}") in result:
            scores = ", ".join(f"{own[key]:{form}} {kind}" for kind, own in networks.items())
            verdict.append(f"{split.capitalize()} {name}: {scores}.")
    if RIVAL in result:
        verdict.append(f"The {kept} network is the result; the other is in {folder.path / RIVAL}.")
    verdict.append(f"Size: {result['params']:,} parameters, {result['macs']:,} MACs.")
    facts = {name: result[key] for key, name in ERRORS.items() if key in result}
    uses = usage(folder, result, f"build({str(folder.path)!r})")
    summary = Summary(facts, f"{uses}  # from bayesnas.train import build", verdict=verdict)
    summary.tables["figures"] = _figures(networks, main, result["timed_shape"])
    rows = [line.split(" -> ") for line in result["blocks"]]
    summary.tables["blocks"] = [["the sum of", "gives"], *rows]
    return with_calibration(summary, result)


def _figures(networks: dict[str, Result], main: str, timed: list[int]) -> list[list[str]]:
    labels = {f"validation_{main}": (f"validation {MEASURES[main].name}", MEASURES[main].form)}
    labels |= {f"test_{key}": (f"test {name}", form) for key, (name, form) in MEASURES.items()}
    labels |= {"params": ("parameters", ","), "macs": ("MACs", ","), "bytes": ("bytes", ",")}
    labels |= {"latency_ms": (f"ms for a batch of {' x '.join(map(str, timed))}", ",.3f")}
    files = [own.get("onnx", {}) for own in networks.values()]
    in_file = f"ONNX, {files[0].get('quantize') or 'float32'}: "
    return [
        ["", *networks],
        *(
            [lead + label, *(format(own[key], form) if key in own else "" for own in columns)]
            for lead, columns in (("", list(networks.values())), (in_file, files))
            for key, (label, form) in labels.items()
            if key in columns[0]
        ),
    ]
