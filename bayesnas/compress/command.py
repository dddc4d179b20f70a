"""A compression from a named model to a run folder."""

from dataclasses import asdict, replace
from functools import partial

from bayesnas.compress import onnx
from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.latency_limit import timed_batch
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.result import CompressResult, Sized
from bayesnas.compress.sources import Sources, check_classes
from bayesnas.compress.summary import summarise
from bayesnas.data.loader import Loaders, make_loaders
from bayesnas.data.scores import held_out_scores
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Customs
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.graph.latency import milliseconds
from bayesnas.models.weights import weights_file
from bayesnas.runs.capture import capture
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.export import export_model
from bayesnas.runs.folder import RunFolder
from bayesnas.uncertainty.calibration import calibrate


def run(settings: CompressCommand) -> None:
    if settings.onnx:
        onnx.check_installed()
    sources = Sources(settings)
    folder = RunFolder("compress", settings, sources.dataset.fingerprint, sources.model_print)

    hardware = Hardware(settings)
    start = sources.starting_point(hardware.device)
    model, dataset = start.model, start.dataset
    staged = replace(settings, dense=replace(settings.dense, epochs=start.dense_epochs))
    loaders = make_loaders(dataset, settings.batch_size, hardware, cutout=settings.cutout)
    customs = Customs(settings.loss, validation=loaders.validation)
    compression = Compression(model, loaders.train, staged, hardware, customs)
    (example,) = compression.work.example.args
    check_classes(compression.teacher, example, len(dataset.classes))
    if folder.result() is None:
        capture(compression.teacher, example)  # or the run would end without its model.pt2

    def store(found: CompressResult) -> Result:
        (inputs,) = timed_batch(compression.work, settings).args
        with hardware.autocast():
            dense_time, time = milliseconds(
                [compression.teacher, compression.network.model], inputs
            )
        exported = export_model(found.model, dataset)
        folder.write("model.pt2", exported)
        notes = {}
        if settings.onnx:
            try:
                converted = onnx.to_onnx(exported, inputs.cpu())
            except UserError as error:  # no reason to lose the run
                notes["onnx_error"] = str(error)
            else:
                folder.write("model.onnx", converted)
        if not start.as_given:
            folder.write("dense.safetensors", weights_file(found.dense.model.state_dict()))
        sizes = []
        for fraction, network in found.sizes.items():
            folder.write(name := f"model-{fraction}.pt2", export_model(network, dataset))
            counts = {"params": count_params(network), "macs": count_macs(network, inputs)}
            sizes.append({"file": name, **counts, **held_out_scores(network, loaders)})
        return {
            **_figures(found, loaders, time),
            "verdict": found.verdict and asdict(found.verdict),
            "zeros": found.zeros,
            "dense": _figures(found.dense, loaders, dense_time),
            "left_whole": found.left_whole,
            "sizes": sizes,
            "start": start.facts,
            **notes,
        }

    def calibration(found: CompressResult) -> Result:
        epochs = compression.trainer.total // len(loaders.train)
        return calibrate(found.model, loaders, folder, found.macs, epochs, settings.calibration)

    summary = partial(summarise, folder, settings)
    execute(folder, hardware, compression.run, store, summary, calibration)


def _figures(network: Sized, loaders: Loaders, latency: float) -> Result:
    return {
        "params": network.params,
        "macs": network.macs,
        "bytes": sum(tensor.nbytes for tensor in network.model.state_dict().values()),
        "latency_ms": latency,
        **held_out_scores(network.model, loaders),
        "widths": network.widths,
    }
