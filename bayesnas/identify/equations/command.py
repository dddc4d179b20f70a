"""From a table, or an example system, to a run folder with equations."""

from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.identify.equations.examples import EXAMPLES, Example, simulate
from bayesnas.identify.equations.integration import integrate
from bayesnas.identify.equations.pipeline import Equation, pose, solve
from bayesnas.identify.equations.rates import RateProblem
from bayesnas.identify.settings import IdentifyCommand
from bayesnas.identify.simulation_table import SIMULATION, as_csv, read_runs
from bayesnas.identify.table import fingerprint, read_columns
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary
from bayesnas.settings import Training

POOR_FIT = 0.5  # of an output's standard deviation
MOST_PANELS, MOST_LISTED = 12, 10


def run(settings: IdentifyCommand) -> None:
    data = _data(settings)
    equations = replace(settings.equations, space=data.space)
    settings = replace(settings, inputs=data.inputs, outputs=data.outputs, equations=equations)
    problem = pose(data.columns, data.inputs, data.outputs, settings.time, equations)
    folder = RunFolder("identify", settings, fingerprint(data.columns))
    hardware = Hardware(Training(device="cpu"))

    def store(found: dict[str, Equation]) -> Result:
        if not isinstance(problem, RateProblem):
            return _as_result(found, "held_out_rmse")
        rates = {name[:-1]: equation.expression for name, equation in found.items()}
        folder.write(SIMULATION, as_csv(integrate(rates, problem.inputs, problem.trajectories)))
        return _as_result(found, "rmse")

    execute(folder, hardware, partial(solve, problem, settings), store, partial(_summarise, folder))


def _data(settings: IdentifyCommand) -> Example:
    source, space = settings.dataset, settings.equations.space
    if source.path is not None:
        names = [*settings.inputs, *([settings.time] if settings.time else settings.outputs)]
        names += [space] if space else []
        return Example(read_columns(source, names), settings.inputs, settings.outputs, space)
    if source.name is None:
        known = ", ".join(EXAMPLES)
        raise UserError(f"Set dataset.path= to your table, or dataset.name= to one of {known}.")
    if settings.time is not None:
        raise UserError("time= names a column of your own table: set dataset.path=.")
    example = simulate(source.name, settings.seed)
    inputs, outputs = settings.inputs or example.inputs, settings.outputs or example.outputs
    return Example(example.columns, inputs, outputs, space or example.space)


def _as_result(found: dict[str, Equation], error: str) -> Result:
    keys = {
        "equations": "text",
        "latex": "latex",
        error: "error",
        "unexplained": "unexplained",
        "stencils": "stencils",
        "alternatives": "alternatives",
        "outliers": "outliers",
    }
    return {
        key: {output: getattr(equation, name) for output, equation in found.items()}
        for key, name in keys.items()
    }


def _summarise(folder: RunFolder, result: Result) -> Summary:
    from_states = "rmse" in result
    label = "RMSE" if from_states else "held-out RMSE"
    errors, shares = result["rmse" if from_states else "held_out_rmse"], result["unexplained"]
    rows = [
        [name, f"{errors[name]:.3g}", f"{shares[name]:.2g}", text]
        for name, text in result["equations"].items()
    ]
    facts = {f"LaTeX of {name}": latex for name, latex in result["latex"].items()}
    for name, stencils in result["stencils"].items():
        for field, weights in stencils.items():
            facts[f"stencil of {name} on {field}"] = ", ".join(f"{x:.6g}" for x in weights)
    for name, lines in result.get("outliers", {}).items():  # version 0.1 looked for none
        if lines:
            listed = ", ".join(map(str, lines[:MOST_LISTED])) + ", ..." * (len(lines) > MOST_LISTED)
            facts[f"outliers of {name}"] = f"{len(lines):,} left out, in data rows {listed}"
    advice = "`sympy.sympify` reads the `equations` in result.json."
    if poor := [name for name, share in shares.items() if share > POOR_FIT]:
        advice += (
            f"\nMuch of {', '.join(poor)} is unexplained. Unless that is noise, name more inputs, "
            "or raise equations.degree or equations.units."
        )
    table = [["output", label, "over its spread", "SymPy"], *rows]
    worst = max(shares, key=shares.__getitem__)
    verdict = f"The {label} is at most {shares[worst]:.2g} of an output's spread, in {worst}."
    summary = Summary(facts, advice, {"equations": table}, verdict=[verdict])
    if from_states:
        summary.figures["the equations beside the data"] = partial(_draw_simulation, folder)
    summary.figures["error against size"] = partial(
        _draw_alternatives, result["alternatives"], label
    )
    return summary


def _draw_simulation(folder: RunFolder) -> Figure:
    runs = read_runs(folder.path)[:MOST_PANELS]
    figure = Figure(figsize=(10, 0.6 + 2.4 * len(runs)), layout="constrained")
    for index, (name, run) in enumerate(runs, 1):
        axes = figure.add_subplot(len(runs), 1, index)
        (dots,) = axes.plot(run["time"], run["measured"], ".", color="0.6", markersize=2)
        for _, own in run.groupby("trajectory"):
            (line,) = axes.plot(own["time"], own["simulated"], "C0", linewidth=1)
        axes.set_xlabel("time")
        axes.set_ylabel(name, parse_math=False)
    figure.legend([dots, line], ["measured", "simulated"], loc="outside upper center", ncols=2)
    return figure


def _draw_alternatives(alternatives: dict[str, list[tuple[int, float]]], label: str) -> Figure:
    names = list(alternatives)[:MOST_PANELS]
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(10, 2.8 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        sizes, errors = zip(*alternatives[name], strict=True)
        axes = figure.add_subplot(rows, columns, index)
        axes.plot(sizes[1:], errors[1:], ".", label="best restart of that size")
        axes.plot(sizes[0], errors[0], "*", markersize=12, label="chosen")
        axes.set(xlabel="weights and units", ylabel=label)
        axes.set_yscale("log" if min(errors) > 0 else "linear")
        axes.set_title(name, parse_math=False)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.axes[0].legend()
    return figure
