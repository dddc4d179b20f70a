"""A finished compression of a text model, rebuilt from its saved form."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayesnas.data.columns import TABLES
from bayesnas.data.dataset import Source, Split
from bayesnas.data.labels import rows_for
from bayesnas.data.metrics import MAIN
from bayesnas.data.scores import score
from bayesnas.data.settings import Data
from bayesnas.data.tables.text_table import read_lines, read_text_table
from bayesnas.data.text import Sentences, read_text, text_dataset, token_limit
from bayesnas.data.text_loader import TextLoader, rows_of
from bayesnas.deploy.formats import ABOUT
from bayesnas.errors import UserError
from bayesnas.models import hugging_face as hub
from bayesnas.predict.scored_data import data_to_score, read_as_run, renumbered, split_to_score
from bayesnas.predict.settings import PredictCommand
from bayesnas.predict.table import Row, answers, header
from bayesnas.saving import load

DENSE = "dense"  # the folder with the dense model's config, and its tokenizer or image processor


@dataclass(frozen=True)
class TextRun:
    folder: Path
    model: Any
    tokenizer: Any
    classes: list[str]
    predicts: str
    columns: list[str]
    fingerprint: str

    @staticmethod
    def read(folder: Path, device: torch.device) -> "TextRun":
        try:
            about = json.loads((folder / ABOUT).read_bytes())
            classes, columns = (list(map(str, about.get(x, ()))) for x in ("classes", "columns"))
            predicts, fingerprint = about["predicts"], about["data_fingerprint"]
            MAIN[predicts]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / ABOUT} is damaged.") from error
        config = hub.read_config(dense := str(folder.absolute() / DENSE), {})
        tokenizer = hub.read_tokenizer(dense, config)
        kind = hub.WRITER if predicts == "tokens" else hub.CLASSIFIER
        model = load(folder, hub.new_model(kind, config)).to(device)
        return TextRun(folder, model, tokenizer, classes, predicts, columns, fingerprint)

    def scores(self, settings: PredictCommand) -> dict[str, float]:
        data, _, own = data_to_score(settings, self.folder, self.columns)
        if data.name != "text":
            raise UserError("The run's network reads texts: give dataset=text.")
        source, corpus = read_text(data, self.predicts, self.tokenizer)
        split = split_to_score(source, data, settings.split, self.fingerprint if own else None)
        if self.predicts == "class" and (rows := rows_for(source.classes, self.classes)):
            source = source._replace(classes=[self.classes[row] for row in rows])
        split = renumbered(split, source, self.classes, str(data.path))
        dataset = replace(text_dataset(source, corpus, split), classes=self.classes)
        size = settings.batch_size if self.predicts != "tokens" else min(settings.batch_size, 4)
        return score(self.model, TextLoader(dataset, split, size, self.model.device))

    def table(self, files: list[str], settings: PredictCommand) -> Iterator[Row]:
        """A header, then a row for each text."""
        data = read_as_run(settings.dataset, self.folder)
        texts = np.concatenate([self._texts(Path(file).expanduser(), data) for file in files])
        if self.predicts == "tokens":
            yield ["text", "continuation"]
            yield from ([text, self._continued(text, settings.tokens)] for (text,) in texts)
            return
        corpus = Sentences(texts, self.tokenizer, token_limit(data, self.predicts, self.tokenizer))
        split = Split(torch.arange(len(texts))[:, None], torch.zeros(len(texts), dtype=torch.int64))
        dataset = text_dataset(Source(self.classes, split, predicts=self.predicts), corpus, split)
        loader = TextLoader(dataset, split, settings.batch_size, self.model.device)
        found = dict(zip(rows_of(loader.split).tolist(), answers(self.model, loader), strict=True))
        yield [*self.columns, *header(self.predicts, self.classes)]
        yield from ([*text, *found[row]] for row, text in enumerate(texts))

    def _texts(self, file: Path, data: Data) -> np.ndarray:
        """The run's columns of a table, or the lines of any other file."""
        columns = data.inputs or self.columns
        if columns and (file.suffix.lower() in TABLES or data.inputs or len(columns) > 1):
            if len(columns) != max(len(self.columns), 1):
                raise UserError(
                    "dataset.inputs must name as many texts as the run's network reads."
                )
            read = read_text_table(file, columns, data.encoding, None, words=columns)
            return np.stack(list(read.values()), 1)
        lines = map(str.strip, read_lines(file, data.encoding))
        return np.array([[line] for line in lines if line], dtype=object)

    def _continued(self, text: str, tokens: int) -> str:
        """The likeliest token each time, after as much of the text's end as leaves room."""
        room = self.tokenizer.model_max_length - tokens
        if room < 1:
            raise UserError(f"tokens={tokens} leaves the model no room for a text: lower it.")
        ids = self.tokenizer(text, verbose=False)["input_ids"][-room:]
        prompt = torch.tensor([ids], device=self.model.device)
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
        (written,) = self.model.generate(prompt, max_new_tokens=tokens, **options)
        return self.tokenizer.decode(written[len(ids) :], skip_special_tokens=True)
