"""The Python functions on a device. The models are built from their configs, with random weights,
so nothing is downloaded: the times hold for trained ones, and the scores mean nothing.
"""

import copy
import math
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn
from torchvision.models import resnet18

import bayesnas
from bayesnas.compress import Budget, compress
from bayesnas.graph.precision import full_precision
from bayesnas.task.batch import tensors_in
from bayesnas.uncertainty import laplace
from tools.benchmarks.timing import Stopwatch, relative_error

MOST_SECONDS = 60


def vit(small):
    import transformers as hf

    tiny = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 1}
    config = hf.ViTConfig(**tiny | {"image_size": 8, "patch_size": 4} if small else {})
    images = torch.randn(32, 3, config.image_size, config.image_size)
    batches = [{"pixel_values": images.roll(shift, 3)} for shift in range(2 if small else 32)]
    return hf.ViTForImageClassification(config), batches


def gpt2(small):
    import transformers as hf

    tiny = {"n_embd": 24, "n_layer": 2, "n_positions": 8, "vocab_size": 9}
    config = hf.GPT2Config(bos_token_id=0, eos_token_id=0, **tiny if small else {})
    tokens = torch.randint(config.vocab_size, (4 if small else 32, 8, config.n_positions))
    return hf.GPT2LMHeadModel(config), [{"input_ids": x, "labels": x} for x in tokens]


def resnet(small):
    count, side = (2, 8) if small else (16, 64)
    model = resnet18(num_classes=10)
    if small:
        model.layer2 = model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(64, 10)
    return model, [(torch.randn(32, 3, side, side), torch.randint(10, (32,))) for _ in range(count)]


class Reader(nn.Module):
    """It meets cuDNN's recurrent layer, and makes a tensor of its own."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.lstm(x + torch.arange(4, device=x.device) / 4)[0][:, -1])


def lstm(small):
    model, signals = Reader(), torch.randn(256, 6, 4)
    labels, optimizer = (signals[:, -1, 0] > 0).long(), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(signals), labels).backward()
        optimizer.step()
    return model, list(zip(signals.split(32), labels.split(32), strict=True))


def built(build, device):
    torch.manual_seed(0)
    model, batches = build(device == "cpu")
    return model.eval().to(device), batches


def device_of(model):
    (found,) = {tensor.device.type for tensor in model.state_dict().values()}
    return found


def compressions(device):
    """Without training, each to 60% of its MACs within a minute. Then the paths that train."""
    one_shot = {"budget": Budget(macs=0.6), "epochs": 0}
    for name, build, options in [
        ("ViT-B", vit, one_shot),
        ("GPT-2", gpt2, one_shot),
        ("ResNet-18", resnet, one_shot),
        ("LSTM, trained", lstm, {"budget": Budget(macs=0.6), "epochs": 2, "cycles": 2}),
        ("LSTM, budget.drop", lstm, {"budget": Budget(drop=0.05), "epochs": 1, "cycles": 1}),
    ]:
        model, batches = built(build, device)
        call = Stopwatch(compress, device)
        result = call(model, batches, validation=batches[-2:], device=device, **options)
        share = result.macs / result.dense.macs
        right = share <= 0.6 and device_of(result.model) == device and math.isfinite(result.score)
        row = {"case": name, "seconds": call.seconds, "MACs": share}
        yield row | {"ok": right and call.seconds <= MOST_SECONDS}


def posteriors(device):
    """Against the CPU's. The devices sample other positions, so the variances differ a little."""
    for build in (resnet, lstm):
        model, batches = built(build, device)
        for covariance in ("kronecker", "diagonal"):
            options = {"covariance": covariance, "draws": 4, "scale": 1.0}
            call = Stopwatch(laplace, device)
            found = call(model, batches[:4], batches[-1:], **options)
            wanted = laplace(copy.deepcopy(model).cpu(), batches[:4], batches[-1:], **options)
            ours, theirs = ([x.cpu() for x in own.variances.values()] for own in (found, wanted))
            error, scores = relative_error(ours, theirs), found.scores(batches[-1:])
            row = {
                "case": f"{build.__name__}, {covariance}",
                "seconds": call.seconds,
                "error": error,
            }
            yield row | {"ok": error <= 0.1 and math.isfinite(scores["log_likelihood"])}


def files(device):
    """A result from the device is saved and exported, and each file gives its outputs on a CPU."""
    for build in (resnet, lstm):
        model, batches = built(build, device)
        small = compress(model, batches, budget=Budget(macs=0.6), epochs=0, device=device).model
        inputs = batches[0][0]
        with tempfile.TemporaryDirectory() as name, full_precision(torch.device(device)):
            folder, wanted = Path(name), small(inputs.to(device)).cpu()
            bayesnas.save(small, folder / "saved")
            loaded = {"saved": bayesnas.load(folder / "saved", model.cpu()).eval()}
            bayesnas.export(small, batches[:1], folder / "model.pt2")
            loaded["pt2"] = torch.export.load(folder / "model.pt2").module()
            if find_spec("onnxruntime"):
                from bayesnas.deploy.runtime import OnnxModule

                bayesnas.export(small, batches[:1], folder / "model.onnx")
                loaded["onnx"] = OnnxModule((folder / "model.onnx").read_bytes())
        for form, module in loaded.items():
            error = relative_error(tensors_in(module(inputs)), [wanted])
            ok = error <= 1e-3 and device_of(small) == device
            yield {"case": f"{build.__name__}, {form}", "error": error, "ok": ok}
