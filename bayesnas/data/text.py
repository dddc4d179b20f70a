"""Texts with labels, or plain text, as a tokenizer encodes them."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnas.data.columns import TABLES, digest_of, read_labelled, split_files
from bayesnas.data.dataset import Augmentation, Corpus, Dataset, Source, Split
from bayesnas.data.settings import Data
from bayesnas.data.tables.text_table import read_lines
from bayesnas.errors import UserError

USUAL_TEXT, USUAL_WINDOW = 512, 128  # tokens
LINES_AT_ONCE = 1000


@dataclass(frozen=True)
class Sentences:
    """`texts` has one or two for each row. They are encoded only when a batch needs them."""

    texts: np.ndarray
    tokenizer: Any
    length: int

    def encode(self, rows: Tensor) -> dict[str, Tensor]:
        columns = self.texts[rows.tolist()].T.tolist()
        options = {"padding": True, "truncation": True, "max_length": self.length}
        return dict(self.tokenizer(*columns, **options, return_tensors="pt"))

    def lengths(self, rows: Tensor) -> Tensor:
        return torch.tensor([sum(map(len, row)) for row in self.texts[rows.tolist()]])


@dataclass(frozen=True)
class Windows:
    """Stretches of running text, all of one length, so that none is padded."""

    tokens: Tensor

    def encode(self, rows: Tensor) -> dict[str, Tensor]:
        return {"input_ids": self.tokens[rows].long()}

    def lengths(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(rows)


def is_plain(settings: Data) -> bool:
    first = next(iter(split_files(settings).values()))
    return first.suffix.lower() not in TABLES and not settings.targets


def token_limit(settings: Data, predicts: str, tokenizer: Any) -> int:
    usual = USUAL_WINDOW if predicts == "tokens" else USUAL_TEXT
    length = settings.length or min(usual, tokenizer.model_max_length)
    if length > tokenizer.model_max_length:
        raise UserError(
            f"dataset.length={length} is more than the {tokenizer.model_max_length} tokens that "
            "the model takes."
        )
    return length


def read_text(settings: Data, predicts: str, tokenizer: Any) -> tuple[Source, Corpus]:
    """A network that `predicts` tokens reads plain text, and any other a table."""
    length = token_limit(settings, predicts, tokenizer)
    if predicts != "tokens":
        source, texts = read_labelled(settings, predicts, texts=True)
        return source, Sentences(texts, tokenizer, length)
    files = split_files(settings)
    windows = [_windows(file, settings.encoding, tokenizer, length) for file in files.values()]
    rows = torch.arange(sum(map(len, windows))).split([len(own) for own in windows])
    splits = {
        split: Split(own[:, None], torch.zeros_like(own))
        for split, own in zip(files, rows, strict=True)
    }
    source = Source(
        [],
        splits.get("train"),
        splits.get("validation"),
        splits.get("test"),
        values="text",
        fingerprint=digest_of(files),
        predicts="tokens",
    )
    return source, Windows(torch.cat(windows))


def text_dataset(
    source: Source,
    corpus: Corpus,
    train: Split,
    validation: Split | None = None,
    test: Split | None = None,
) -> Dataset:
    return Dataset(
        "text",
        source.classes,
        train,
        validation,
        test,
        mean=torch.zeros(1),
        std=torch.ones(1),
        augmentation=Augmentation(),
        shape=(),
        full_shape=(),
        values="text",
        fingerprint=source.fingerprint,
        predicts=source.predicts,
        columns=source.columns,
        corpus=corpus,
    )


def _windows(file: Path, encoding: str, tokenizer: Any, length: int) -> Tensor:
    lines = read_lines(file, encoding)
    starts = range(0, len(lines), LINES_AT_ONCE)
    passages = ["\n" * bool(n) + "\n".join(lines[n : n + LINES_AT_ONCE]) for n in starts]
    encoded = tokenizer(passages, add_special_tokens=False, verbose=False)["input_ids"]
    tokens = torch.from_numpy(np.fromiter(chain.from_iterable(encoded), np.int32))
    if len(tokens) < length:
        raise UserError(
            f"{file} has {len(tokens)} tokens, too few for a window of {length}: lower "
            "dataset.length."
        )
    return tokens[: len(tokens) // length * length].view(-1, length)
