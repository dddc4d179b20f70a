"""Tiny models of the families that users bring, with their usual batches and no wrapper."""

import pytest
import torch

from bayesnas.compress import Budget, compress
from bayesnas.graph.cost import count_macs
from bayesnas.task import Batch

hf = pytest.importorskip("transformers")

# Untrained models cannot teach.
QUICK = {"epochs": 1, "cycles": 2, "curvature_samples": 16, "multiple": 1, "distil": 0}
TOKENS = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
WRITERS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_inner=16, n_layer=2, n_head=4, **TOKENS)
    ),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            num_attention_heads=8,
            num_key_value_heads=4,
            tie_word_embeddings=True,
            **SIZES,
            **TOKENS,
        )
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def text(length, padded=True):
    mask = torch.arange(length) < torch.randint(3, length + 1, (8, 1)) + length * (not padded)
    return {"input_ids": torch.randint(3, 32, (8, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_a_language_model_loses_heads_and_generates_with_its_cache(name, padded):
    model = WRITERS[name]().eval()
    batches = [(batch := text(8, padded)) | {"labels": batch["input_ids"]} for _ in range(3)]
    result = compress(model, batches, budget=Budget(macs=0.6), **QUICK)
    small, call = result.model, Batch((batch["input_ids"],))
    assert (
        type(small) is type(model) and small.lm_head.weight is small.get_input_embeddings().weight
    )
    assert count_macs(small, call) <= 0.6 * count_macs(model, call)
    assert all("normalised together" in why for n, why in result.left_whole.items() if "proj" in n)

    prompts = {key: value.flip(1) for key, value in text(13).items()}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    cached, plain = (
        small.generate(**prompts, **options, use_cache=x).logits for x in (True, False)
    )
    torch.testing.assert_close(cached, plain)


def classifier():
    config = hf.BertConfig(num_attention_heads=4, hidden_dropout_prob=0, **SIZES, **TOKENS)
    return hf.BertForSequenceClassification(config).eval()


def test_what_lies_in_the_padding_changes_nothing():
    model = classifier()
    batches = [text(9) | {"labels": torch.randint(2, (8,))} for _ in range(3)]
    others = [b | {"input_ids": b["input_ids"].where(b["attention_mask"] > 0, 7)} for b in batches]
    first, second = (compress(model, x, epochs=0, cycles=2, multiple=1) for x in (batches, others))
    assert first.plan == second.plan and first.score == second.score
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())
    assert first.model(**text(20)).logits.shape == (8, 2)


def test_a_model_that_needs_its_labels_to_decode():
    config = hf.T5Config(
        d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=4, decoder_start_token_id=0, **TOKENS
    )
    batches = [text(6) | {"labels": torch.randint(3, 32, (8, 6))} for _ in range(2)]
    result = compress(hf.T5ForConditionalGeneration(config), batches, budget=0.7, **QUICK)
    assert result.macs <= 0.7 * result.dense.macs
    assert len(result.model.generate(**text(11), max_new_tokens=3)) == 8


def test_shifted_windows_run_at_a_second_size():
    config = hf.SwinConfig(
        image_size=16, patch_size=2, embed_dim=16, depths=[2], num_heads=[4], window_size=4
    )
    batches = [{"pixel_values": torch.randn(8, 3, 16, 16)} for _ in range(2)]
    result = compress(hf.SwinForImageClassification(config), batches, **QUICK)
    assert result.macs <= result.dense.macs / 2
    assert result.model(torch.randn(3, 3, 32, 24)).logits.shape == (3, 2)
