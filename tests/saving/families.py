"""Tiny models of the families that users bring, and a batch for each."""

import timm
import torch
import torchvision
import transformers as hf
from torch import nn

from tests.saving.residual import Residual

TOKENS = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, **TOKENS}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, **SIZES}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 16, 2, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def stock_encoder():
    layer = nn.TransformerEncoderLayer(16, 4, 4, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 1), nn.Flatten(), nn.Linear(80, 3))


def mobilenet():
    blocks = [[2, 8, 2, 1]]
    model = torchvision.models.MobileNetV2(3, 0.25, blocks)
    return nn.Sequential(
        *model.features[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    )


def resnet():
    block = timm.models.resnet.BasicBlock
    return timm.models.ResNet(block, (1, 1, 1, 1), 3, channels=(8, 8, 8, 8))


def vit():
    return timm.models.VisionTransformer(16, 8, num_classes=3, embed_dim=16, depth=1, num_heads=4)


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(num_attention_heads=4, **SIZES))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=4, **TOKENS))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **HEADS))


def qwen2():
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**HEADS))


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **TOKENS))


def values(*shape):
    return lambda: torch.randn(16, *shape)


def text(*more):
    return {name: torch.randint(3, 32, (8, 6)) for name in ("input_ids", *more)}


FAMILIES = {
    "residual": (Residual, values(24)),
    "lstm": (Recurrent, values(5, 4)),
    "encoder": (stock_encoder, values(5, 16)),
    "mobilenet": (mobilenet, values(3, 8, 8)),
    "resnet": (resnet, values(3, 32, 32)),
    "vit": (vit, values(3, 16, 16)),
    "bert": (bert, text),
    "gpt2": (gpt2, text),
    "llama": (llama, text),
    "t5": (t5, lambda: text("decoder_input_ids")),
}


def logits(model, batch):
    return model(**batch).logits if isinstance(batch, dict) else model(batch)
