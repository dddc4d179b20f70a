import pytest

from bayesnas.compress import Budget, compress
from bayesnas.compress.latency_limit import width_multiple
from bayesnas.compress.settings import CompressSettings
from bayesnas.deploy import speed
from bayesnas.engine import latency
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs
from bayesnas.surgery.prunable import Prunable
from tests.deploy.networks import cnn, images


def test_a_budget_is_timed_in_onnxruntime_with_few_exports(monkeypatch):
    batches, times, deploy = images(batches=3), {}, speed.as_deployed

    def deployed(model, call, quantize):
        file = deploy(model, call, quantize)
        assert (quantize, call.samples, call.run(file).shape) == ("int8", 3, (3, 4))
        times[file] = clock(model)
        return file

    def clock(model):
        return 1 + (count_macs(model, batches[0][0]) / 1e4) ** 0.8

    monkeypatch.setattr(speed, "as_deployed", deployed)
    monkeypatch.setattr(latency, "milliseconds", lambda files, _: [times[x] for x in files])
    options = {"epochs": 0, "cycles": 6, "curvature_samples": 8, "multiple": 1, "latency_batch": 3}
    model = cnn(32).eval()
    result = compress(
        model, batches, budget=Budget(latency=0.5), onnx=True, quantize="int8", **options
    )
    assert 0.4 < clock(result.model) / clock(model) <= 0.5
    assert len(times) <= 6


@pytest.mark.parametrize("block", [8, 16, 64])
@pytest.mark.parametrize(("convolutional", "quantize"), [(True, "int8"), (False, None)])
def test_widths_follow_the_kernels_block(block, convolutional, quantize, monkeypatch):
    def clock(files, call):
        widths = [call.run(file).shape[1 if convolutional else -1] for file in files]
        return [(width + -width % block) ** 2 for width in widths]

    monkeypatch.setattr(speed, "milliseconds", clock)
    assert speed.fastest_multiple.__wrapped__(convolutional, quantize, 1) == min(block, 32)


def test_int8_needs_onnx():
    with pytest.raises(UserError, match="set onnx=true"):
        compress(cnn(), images(), quantize="int8")


def test_the_multiple_is_measured_only_for_onnx_and_unless_it_is_set(monkeypatch):
    monkeypatch.setattr(speed, "fastest_multiple", lambda convolutional, *_: 32 * convolutional)
    network = Prunable(cnn(), images()[0][0])
    for onnx, given, used in (True, None, 32), (True, 4, 4), (False, None, 8):
        assert width_multiple(network, CompressSettings(onnx=onnx, multiple=given)) == used
