"""Tiny Hugging Face models in float64, and padded batches for them."""

import pytest
import torch
from torch import Tensor, nn

from bayesnas.curvature import Gate
from tests.curvature.networks import randomised

WORDS = 5
TEXTS = [[1, 2, 3, 4], [4, 2], [3, 3, 1]]


def text_model(kind: str) -> nn.Module:
    """With a gate on the features of its word embeddings."""
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": WORDS, "hidden_size": 4, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 8}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if kind == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, n_inner=4))
    elif kind == "llama":
        config = hf.LlamaConfig(**sizes, intermediate_size=4, num_key_value_heads=1)
        model = hf.LlamaForCausalLM(config)
    else:
        head = (
            hf.BertForTokenClassification if kind == "tagger" else hf.BertForSequenceClassification
        )
        model = head(hf.BertConfig(**sizes, intermediate_size=4, num_labels=WORDS))
    words = model.get_input_embeddings()
    words.gate = Gate(1, 4)
    words.register_forward_hook(lambda module, _, result: result * module.gate())
    return randomised(model)[0]


def padded(kind: str, length: int = 4, filler: int = 0, left: bool = False) -> dict[str, Tensor]:
    """Labels at the padding are the filler, as they are after `labels = input_ids`."""

    def rows(texts: list[list[int]], filler: int) -> Tensor:
        fill = [[filler] * (length - len(text)) for text in texts]
        parts = zip(fill, texts, strict=True) if left else zip(texts, fill, strict=True)
        return torch.tensor([first + second for first, second in parts])

    words, mask = rows(TEXTS, filler), rows([[1] * len(text) for text in TEXTS], 0)
    labels = torch.tensor([0, 2, 1]) if kind == "classifier" else words.clone()
    return {"input_ids": words, "attention_mask": mask, "labels": labels}
