"""Tiny Hugging Face models from configs, in folders as `save_pretrained` writes them.

As a script, it writes `classifier/` and `reviews/` into the working directory.
"""

import random
from pathlib import Path

import tokenizers
import torch
import transformers as hf

MOODS = (["bad", "dull", "awful"], ["good", "fine", "great"])
FILLERS = ["the", "film", "plot", "is", "a", "very"]
WORDS = ["[PAD]", "[UNK]", *MOODS[0], *MOODS[1], *FILLERS]


def reviews(count, seed=0):
    draw = random.Random(seed)
    for row in range(count):
        words = draw.choices(FILLERS, k=draw.randint(1, 8))
        words.insert(draw.randint(1, len(words)), draw.choice(MOODS[row % 2]))
        yield " ".join(words), row % 2


def write_reviews(folder):
    folder.mkdir()
    for seed, (name, count) in enumerate({"train": 200, "dev": 40}.items()):
        rows = [("sentence", "label"), *reviews(count, seed)]
        (folder / f"{name}.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in rows))
    return folder


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "token_type_ids", "attention_mask"]  # BERT's, which DistilBERT shares
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="[PAD]", model_input_names=names
    )


def trained(model, folder, batch, steps=40):
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.005)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def classifier(folder):
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 64, "n_layers": 1, "n_heads": 4, "dropout": 0.0}
    names = {"id2label": {0: "NEGATIVE", 1: "=POSITIVE"}, "max_position_embeddings": 32}
    config = hf.DistilBertConfig(vocab_size=len(WORDS), **sizes, **names)
    texts, labels = zip(*reviews(96, seed=7), strict=True)
    batch = tokenizer()(list(texts), padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor(labels)
    return trained(hf.DistilBertForSequenceClassification(config), folder, batch)


def writer(folder):
    """It has learnt that the fillers follow each other in order."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_inner": 64, "n_layer": 1, "n_head": 4, "n_positions": 16}
    config = hf.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    tokens = torch.tensor(tokenizer()(" ".join(FILLERS * 16))["input_ids"]).view(-1, 16)
    return trained(hf.GPT2LMHeadModel(config), folder, {"input_ids": tokens, "labels": tokens})


def viewer(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.ViTConfig(image_size=16, patch_size=8, num_attention_heads=2, num_labels=5, **sizes)
    hf.ViTForImageClassification(config).save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    classifier(Path("classifier"))
    write_reviews(Path("reviews"))
