"""Published models as their authors wrote them, with their usual batches and losses.

    python -m tools.benchmarks.real_models DATA [NAME ...]

`DATA` has `sst2/`, `wikitext-2-raw/` and `imagenet-sample/`. Each model takes a few steps, must
come back as its own class within its budget, and is then used in its usual way at another size.
The detectors get made-up boxes, and torchvision's have random weights: their scores mean nothing.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import transformers as hf
from PIL import Image
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

from bayesnas.compress import Budget, compress
from bayesnas.graph.cost import count_macs
from bayesnas.task import task_for
from tools.benchmarks.table import report

BRIEF = {"epochs": 1, "cycles": 2, "finetune": 0.5, "curvature_samples": 8}


def photos(data, count):
    files = sorted((data / "imagenet-sample/train").glob("*/*"))
    return [Image.open(file).convert("RGB") for file in files[:: len(files) // count][:count]]


def distilbert(data):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def rows(file):
        lines = (data / "sst2" / file).read_text("utf-8").splitlines()[1:]
        return [(text, int(label)) for text, label in (line.split("\t") for line in lines)]

    examples = [tokenizer(text) | {"label": label} for text, label in rows("train.tsv")[:1024]]
    collate = hf.DataCollatorWithPadding(tokenizer)
    batches = torch.utils.data.DataLoader(examples, 32, shuffle=True, collate_fn=collate)

    def use(model):
        texts, labels = zip(*rows("dev.tsv"), strict=True)
        classify = hf.pipeline("text-classification", model, tokenizer=tokenizer)
        answers = [found["label"] == "POSITIVE" for found in classify(list(texts), batch_size=16)]
        return f"pipeline: {(torch.tensor(answers) == torch.tensor(labels)).float().mean():.1%}"

    model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    return model, batches, use, {"epochs": 1, "cycles": 4}


def gpt2(data):
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    text = (data / "wikitext-2-raw/wiki.valid.raw").read_text("utf-8")[:60_000]
    windows = torch.tensor(tokenizer(text)["input_ids"][: 64 * 128]).view(64, 128)
    batches = [{"input_ids": part, "labels": part} for part in windows.split(4)]

    def use(model):
        prompt = tokenizer("The history of the city begins", return_tensors="pt")
        options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 50256}
        cached, plain = (model.generate(**prompt, **options, use_cache=x) for x in (True, False))
        assert cached.equal(plain), "the cache changes what is generated"
        return f"generate: {tokenizer.decode(cached[0])!r}"

    model = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    return model, batches, use, BRIEF | {"budget": Budget(macs=0.8), "curvature_samples": 48}


def vit(data):
    name = "google/vit-base-patch16-224"
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    pixels = hf.AutoImageProcessor.from_pretrained(name)(photos(data, 32), return_tensors="pt")
    with torch.no_grad():
        parts = pixels["pixel_values"].split(4)
        batches = [{"pixel_values": x, "labels": model(x).logits.argmax(1)} for x in parts]

    def use(model):
        logits = model(torch.randn(1, 3, 160, 288), interpolate_pos_encoding=True).logits
        return f"160 x 288 px: {list(logits.shape)}"

    return model, batches, use, BRIEF


def detr(data):
    model = hf.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    pixels = torch.stack([to_tensor(x.resize((224, 224))) for x in photos(data, 8)])
    label = {"class_labels": torch.tensor([18]), "boxes": torch.tensor([[0.5, 0.5, 0.6, 0.7]])}
    batches = [
        {"pixel_values": x, "pixel_mask": torch.ones(2, 224, 224).long(), "labels": [label] * 2}
        for x in (pixels.sub(0.45) / 0.225).split(2)
    ]

    def use(model):
        return f"320 x 256 px: {list(model(torch.randn(1, 3, 320, 256)).pred_boxes.shape)}"

    return model, batches, use, BRIEF


def _detector(data, model):
    images = [to_tensor(x)[:, : 224 - 8 * i] for i, x in enumerate(photos(data, 8))]
    target = {"boxes": torch.tensor([[20.0, 30, 150, 140]]), "labels": torch.tensor([3])}
    batches = [(images[i : i + 2], [target] * 2) for i in range(0, 8, 2)]

    def use(model):
        (found,) = model([torch.rand(3, 300, 420)])
        return f"300 x 420 px: {sorted(found)}"

    return model, batches, use, BRIEF


def ssdlite(data):
    return _detector(data, detection.ssdlite320_mobilenet_v3_large(weights_backbone=None))


def fcos(data):
    sizes = {"min_size": 224, "max_size": 320}
    return _detector(data, detection.fcos_resnet50_fpn(weights_backbone=None, **sizes))


CASES = {case.__name__: case for case in (distilbert, gpt2, vit, detr, ssdlite, fcos)}


def run(data, names):
    for name in names:
        torch.manual_seed(0)
        model, batches, use, settings = CASES[name](data)
        settings, start = {"budget": Budget(macs=0.6)} | settings, time.process_time()
        result = compress(model, batches, **settings)
        seconds, first = time.process_time() - start, next(iter(batches))
        task = task_for(model, first, None)
        call = task.for_inference(task.load(first))
        share, budget = count_macs(result.model, call) / count_macs(model, call), settings["budget"]
        with torch.no_grad():
            dense, small = use(model.eval()), use(result.model)
        # Text batches differ in length, and attention's share of the MACs with them.
        within = 0.96 * budget.macs <= share <= 1.002 * budget.macs
        row = {
            "model": type(result.model).__name__,
            "% of MACs": f"{100 * share:.2f}",
            "score": f"{result.dense.score:.3f} to {result.score:.3f}",
            "dense": dense,
            "compressed": small,
            "CPU seconds": round(seconds),
            "ok": type(result.model) is type(model) and within,
        }
        print(row, file=sys.stderr, flush=True)
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=[*CASES, []])
    given = parser.parse_args()
    sys.exit(not report("real models", run(given.data, given.names or CASES), as_json=False))
