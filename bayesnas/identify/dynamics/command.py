"""`python -m bayesnas.identify task=dynamics`."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.identify.dynamics.export import export_step
from bayesnas.identify.dynamics.pipeline import Identification
from bayesnas.identify.dynamics.result import DynamicsResult
from bayesnas.identify.settings import IdentifyCommand
from bayesnas.identify.simulation_table import SIMULATION, as_csv, read_runs
from bayesnas.identify.table import fingerprint, read_columns
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.settings import Training

MOST_PANELS = 12


def run(settings: IdentifyCommand) -> None:
    if settings.dataset.path is None:
        raise UserError("task=dynamics reads a CSV or MAT file of yours: set dataset.path=FILE.")
    dynamics = settings.dynamics
    names = [*settings.inputs, *settings.outputs, *dynamics.test_inputs, *dynamics.test_outputs]
    table = read_columns(settings.dataset, names, ragged=True)  # records may differ in length
    hardware = Hardware(Training(device="cpu"))
    identification = Identification(table, settings, hardware)
    folder = RunFolder("identify", settings, fingerprint(table))

    def store(found: DynamicsResult) -> Result:
        columns = identification.inputs, identification.outputs
        folder.write("model.pt2", export_step(found.model, *columns))
        if found.tests:
            folder.write(SIMULATION, as_csv(_as_table(found)))
        return {
            "rmse": found.rmse,
            "tests": {
                name: {"rmse": test.rmse, "coverage": test.coverage, "rows": len(test.rows)}
                for name, test in found.tests.items()
            },
            "validation_rmse": found.validation_rmse,
            "lags": found.lags,
            "support": found.support,
            "saturation": found.saturation,
            "members": len(found.model.weights),
            "params": found.params,
        }

    execute(folder, hardware, identification.run, store, partial(_summarise, folder))


def _as_table(found: DynamicsResult) -> pd.DataFrame:
    frames = []
    for name, test in found.tests.items():
        lower, upper = test.simulation.band
        values = {"measured": test.measured, "simulated": test.simulation.mean}
        values |= {"lower": lower, "upper": upper}
        frames.append(pd.DataFrame({"output": name, "row": test.rows, **values}))
    return pd.concat(frames)


def _summarise(folder: RunFolder, result: Result) -> Summary:
    lags = [(name, ", ".join(map(str, kept)) or "none") for name, kept in result["lags"].items()]
    summary = Summary(
        {},
        f"{folder.path / 'model.pt2'} takes one step of the model: see docs/dynamics.md.",
        {"lags that matter": [("column", "samples back"), *lags]},
    )
    for name, levels in result["saturation"].items():
        summary.facts[f"{name} saturates"] = "at " + " and ".join(f"{x:.6g}" for x in levels)
    summary.verdict = [
        f"Held-out RMSE: {result['validation_rmse']:.4g} for one network.",
        f"Size: {result['members']} networks, {result['params']:,} weights in all.",
    ]
    if result["tests"]:
        summary.verdict.insert(0, f"Free-run RMSE: {result['rmse']:.4g} on the test rows.")
        summary.tables["free run on the test rows"] = [
            ("output", "rows", "RMSE", "inside the 95% band"),
            *(
                (name, f"{test['rows']:,}", f"{test['rmse']:.4g}", f"{test['coverage']:.0%}")
                for name, test in result["tests"].items()
            ),
        ]
        summary.figures["free run with its 95% band"] = partial(_draw, folder)
    return summary


def _draw(folder: RunFolder) -> Figure:
    runs = read_runs(folder.path)[:MOST_PANELS]
    figure = Figure(figsize=(10, 0.6 + 2.8 * len(runs)), layout="constrained")
    for index, (name, run) in enumerate(runs, 1):
        axes = figure.add_subplot(len(runs), 1, index)
        axes.plot(run["row"], run["measured"], "k", linewidth=0.8, label="measured")
        axes.plot(run["row"], run["simulated"], label="simulated")
        axes.fill_between(run["row"], run["lower"], run["upper"], alpha=0.25, label="95% band")
        axes.set_xlabel("row")
        axes.set_ylabel(name, parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
