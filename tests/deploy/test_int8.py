import onnx
import torch
from torch import nn

from bayesnas.deploy import OnnxModule, export_bytes
from tests.deploy.networks import cnn, images


def operators(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def test_convolutions_are_static_and_linear_layers_dynamic():
    model, held_out = cnn(64).eval(), images(batches=3)
    content, result = export_bytes(model, images(), "onnx", quantize="int8", validation=held_out)
    assert (result.quantize, result.float_layers, result.samples) == ("int8", [], 24)
    assert {"QuantizeLinear", "MatMulInteger"} <= set(operators(content))
    assert "Relu" not in operators(content)  # so activations stay in 8 bits between the layers
    assert len(content) < 0.35 * sum(p.nbytes for p in model.parameters())
    inputs = held_out[0][0]
    torch.testing.assert_close(OnnxModule(content)(inputs), model(inputs), atol=0.02, rtol=0)


@torch.no_grad()
def test_only_the_layer_that_reads_an_outlier_stays_in_floating_point():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=index == 1) for index in range(4)))
    model[1].bias[0], model[2].weight[:, 0] = 300, 0
    batches = [torch.randn(32, 16)]
    content, result = export_bytes(model, batches, "onnx", quantize="int8")
    assert result.float_layers == ["2"] and operators(content).count("MatMulInteger") == 3
    assert 0 < result.divergence <= 0.03
    _, careless = export_bytes(model, batches, "onnx", quantize="int8", tolerance=1e3)
    assert careless.float_layers == [] and careless.divergence > 0.3


def test_a_file_with_no_int8_layer_says_so():
    content, result = export_bytes(cnn(), images(), "onnx", quantize="int8", tolerance=1e-12)
    assert result.quantize is None and sorted(result.float_layers) == ["0", "3", "7"]
    assert "No layer can be int8" in str(result) and "QuantizeLinear" not in operators(content)
