"""The Hugging Face model and the texts that a command names."""

import hashlib
import re
from dataclasses import replace

import torch

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.probe import Hits, Probe
from bayesnas.compress.starting_point import StartingPoint
from bayesnas.data.dataset import PREDICTS, with_splits
from bayesnas.data.labels import rows_for
from bayesnas.data.load import checked_splits
from bayesnas.data.scores import predictions
from bayesnas.data.text import is_plain, read_text, text_dataset
from bayesnas.data.text_loader import TextLoader
from bayesnas.errors import UserError
from bayesnas.models import hugging_face as hub
from bayesnas.models.weights import load_weights, read_weights, weights_file
from bayesnas.runs.folder import ModelPrint


class TextSources:
    """As `Sources`: a classifier for a table of texts, and a language model for plain text."""

    def __init__(self, settings: CompressCommand) -> None:
        self._settings, wanted, data = settings, settings.model, settings.dataset
        if wanted.kind != "hf":
            raise UserError("dataset=text needs a tokenizer: give model=hf and its model.name.")
        if (plain := is_plain(data)) and settings.loss != "cross_entropy":
            raise UserError(f"loss={settings.loss} needs a table with targets, not plain text.")
        self._name = str(wanted.name)
        self._config = hub.read_config(wanted.name, wanted.arguments or {})
        self._tokenizer = hub.read_tokenizer(self._name, self._config)
        predicts = "tokens" if plain else PREDICTS[settings.loss]
        source, corpus = read_text(data, predicts, self._tokenizer)
        self.dataset = text_dataset(source, corpus, *checked_splits(source, data))
        kind, labels = hub.WRITER if plain else hub.CLASSIFIER, hub.labels_of(self._config)
        has_head = plain or self._take_head(labels)
        torch.manual_seed(settings.seed)
        if wanted.pretrained and not wanted.weights:
            self._model, new = hub.pretrained_model(kind, self._name, self._config)
            self._trained = has_head and not new
            if plain:
                self._check_writes(new)
            elif not self._trained:
                self._check_will_train(new, labels)
        else:
            self._model, self._trained = hub.new_model(kind, self._config), bool(wanted.weights)
            new = [] if wanted.weights else list(self._model.state_dict())
            if wanted.weights:
                load_weights(self._model, read_weights(wanted.weights), wanted.weights)
        hub.drop_unused_inputs(self._tokenizer, self._model)
        # Random weights are left out, as their last bits depend on the processor.
        given = {key: x for key, x in self._model.state_dict().items() if key not in new}
        self.model_print = ModelPrint(hashlib.sha256(weights_file(given)).hexdigest())

    def starting_point(self, device: torch.device) -> StartingPoint:
        settings, dataset, trained = self._settings, self.dataset, self._trained
        if trained and dataset.predicts == "class":
            self._check_better_than_chance(device)
        loss = None if dataset.predicts == "tokens" else settings.loss
        epochs = 0 if trained else settings.dense.epochs
        facts = {"texts": " and ".join(dataset.columns)} if dataset.columns else {}
        model = self._model.cpu()
        return StartingPoint(model, dataset, loss, epochs, trained, facts, self._tokenizer)

    def _take_head(self, labels: list[str]) -> bool:
        """Order the targets as the head's `labels`, if they are those; else name it for them."""
        dataset, classifies = self.dataset, self.dataset.predicts == "class"
        rows = rows_for(dataset.classes, labels)
        unnamed = all(re.fullmatch(r"LABEL_\d+", name) for name in labels)
        if classifies and rows and len(labels) > 1:
            numbers = torch.tensor(rows)
            dataset = with_splits(dataset, lambda x: replace(x, targets=numbers[x.targets]))
            classes = list(map(str, range(len(labels)))) if unnamed else labels
            self.dataset = replace(dataset, classes=classes)
            return True
        if not classifies and rows and len(rows) == len(labels):
            order = torch.tensor(rows).argsort()
            dataset = with_splits(dataset, lambda x: replace(x, targets=x.targets[:, order]))
            self.dataset = replace(dataset, classes=[dataset.classes[i] for i in order])
            return True
        hub.name_outputs(self._config, dataset.classes)
        return len(labels) == len(dataset.classes) and (unnamed or len(labels) == 1)

    def _check_will_train(self, new: list[str], labels: list[str]) -> None:
        if self._settings.dense.epochs:
            return
        has_head = any("Classification" in name for name in self._config.architectures or ())
        cause = f"its labels are {', '.join(labels[:5])}"
        cause = cause if has_head or not new else f"it has no weights for {new[0]}"
        raise UserError(
            f"{self._name} does not predict {', '.join(self.dataset.classes[:5])}, as {cause}. "
            "Name the labels as it does, give a fine-tuned model, or set dense.epochs to train it."
        )

    def _check_writes(self, new: list[str]) -> None:
        """A masked language model loads as a causal one too, but sees the tokens it predicts."""
        own = self._config.architectures or [type(self._model).__name__]
        if new or not any(re.search("CausalLM|LMHead", name) for name in own):
            raise UserError(
                f"{self._name} is a {own[0]}, and plain text needs a causal language model. "
                "For a table, end the file's name in .csv or .tsv, or set dataset.targets."
            )

    def _check_better_than_chance(self, device: torch.device) -> None:
        size, classes = self._settings.batch_size, self.dataset.classes
        loader = TextLoader(
            self.dataset, Probe(self.dataset, size, device).balanced(), size, device
        )
        hits = Hits.of(predictions(self._model.to(device), loader), loader.split.targets)
        if not hits.beat_chance:
            raise UserError(
                f"The dense model is no better than chance, so it cannot teach: {hits}. Check that "
                f"the labels mean what its own do, in their order ({', '.join(classes[:5])})."
            )
