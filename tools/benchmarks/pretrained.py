"""Pretrained models with calibration batches and a test score, for pruning without training."""

import math
import random
from dataclasses import dataclass

import timm
import torch
import transformers as hf
from PIL import Image
from torch import nn

WINDOW = 256


@dataclass
class Case:
    """`score` is an accuracy in % or a perplexity. `batches` takes the seed of a sample."""

    model: nn.Module
    batches: object
    score: object
    shares: tuple[float, ...]
    blocks: nn.Module | None = None  # if set, shares are of its MACs: all but the output layer's


def distilbert(data):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def rows(file):
        return [x.split("\t") for x in (data / "sst2" / file).read_text("utf-8").splitlines()[1:]]

    def batched(rows):
        rows = sorted(rows, key=lambda row: len(row[0]))
        parts = (zip(*rows[start : start + 50], strict=True) for start in range(0, len(rows), 50))
        return [
            dict(tokenizer(list(texts), padding=True, return_tensors="pt"))
            | {"labels": torch.tensor(list(map(int, labels)))}
            for texts, labels in parts
        ]

    test = batched(rows("dev.tsv"))

    def score(model):
        return (
            100
            * torch.cat([model(**b).logits.argmax(1) == b["labels"] for b in test])
            .double()
            .mean()
            .item()
        )

    def batches(seed):
        return batched(random.Random(seed).sample(rows("train.tsv"), 2000))

    return Case(
        hf.AutoModelForSequenceClassification.from_pretrained(name), batches, score, (0.25,)
    )


def _language_model(data, name, shares):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def windows(split):
        text = (data / f"wikitext-2-raw/wiki.{split}.raw").read_text("utf-8")
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        return tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)

    def batched(windows):
        return [{"input_ids": part, "labels": part} for part in windows.split(4)]

    valid, test = windows("valid"), windows("test")
    test = batched(test[:: len(test) // 32][:32])

    def batches(seed):
        return batched(valid[random.Random(seed).sample(range(len(valid)), 128)])

    def score(model):
        return math.exp(sum(model(**batch).loss.item() for batch in test) / len(test))

    model = hf.AutoModelForCausalLM.from_pretrained(name)
    return Case(model, batches, score, shares, model.transformer)


def distilgpt2(data):
    return _language_model(data, "distilbert/distilgpt2", (0.8, 0.6))


def gpt2(data):
    return _language_model(data, "openai-community/gpt2", (0.8,))


def _photos(data, model, transform, count, tested):
    """There is one photo of each class in each split."""

    def batched(split, classes):
        files = sorted((data / "imagenet-1000" / split).glob("*/*"))
        images = torch.stack([transform(Image.open(files[c]).convert("RGB")) for c in classes])
        return list(zip(images.split(25), torch.tensor(classes).split(25), strict=True))

    test = batched("val", range(0, 1000, 1000 // tested))

    def score(model):
        logits = (getattr(y := model(images), "logits", y) for images, _ in test)
        right = [y.argmax(1) == labels for y, (_, labels) in zip(logits, test, strict=True)]
        return 100 * torch.cat(right).double().mean().item()

    def batches(seed):
        return batched("train", random.Random(seed).sample(range(1000), count))

    return Case(model, batches, score, (0.7,))


def _resnet(data, name):
    transform = timm.data.create_transform(160, crop_pct=160 / 168, interpolation="bicubic")
    return _photos(data, timm.create_model(name, pretrained=True), transform, 1000, 1000)


def resnet18(data):
    return _resnet(data, "resnet18.a1_in1k")


def resnet50(data):
    return _resnet(data, "resnet50.a1_in1k")


def vit(data):
    """It is large for a CPU, so it has 125 photos to calibrate on and 250 to be scored on."""
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    transform = timm.data.create_transform(224, crop_pct=1, mean=[0.5] * 3, std=[0.5] * 3)
    return _photos(data, model, transform, 125, 250)


CASES = {case.__name__: case for case in (distilbert, distilgpt2, resnet18, gpt2, resnet50, vit)}
