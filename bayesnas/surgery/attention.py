"""`nn.MultiheadAttention` with fewer heads than fill its width, which the stock class refuses."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class NarrowAttention(nn.MultiheadAttention):
    """It has the same parameters and arguments; `num_heads * head_dim` may be below `embed_dim`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched, parts = query.dim() == 3, self._projected(query, key, value)
        time_first = batched and not self.batch_first
        q, k, v = (
            (x.transpose(0, 1) if time_first else x)
            .unflatten(-1, (self.num_heads, self.head_dim))
            .transpose(-3, -2)
            for x in parts
        )
        bias = _added(attn_mask, q)
        if bias is not None and bias.dim() == 3 and batched:  # one for each sample and head
            bias = bias.unflatten(0, (-1, self.num_heads))
        if (padding := _added(key_padding_mask, q)) is not None:
            padding = padding[..., None, None, :]
            bias = padding if bias is None else bias + padding
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
            weights = (scores if bias is None else scores + bias).softmax(-1)
            weights = functional.dropout(weights, dropout)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, bias, dropout)
        mixed = mixed.transpose(-3, -2).flatten(-2)
        outputs = functional.linear(mixed, self.out_proj.weight, self.out_proj.bias)
        return outputs.transpose(0, 1) if time_first else outputs, weights

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return functional.linear(query, packed, bias).chunk(3, -1)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if packed is None else packed.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return tuple(map(functional.linear, (query, key, value), weights, biases))


def _added(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask if mask is None else mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def stock_attentions(model: nn.Module) -> list[str]:
    """Those that `make_narrow` can stand in for."""
    return [
        path
        for path, module in model.named_modules()
        if type(module) is nn.MultiheadAttention
        and module.bias_k is None
        and not module.add_zero_attn
    ]


def make_narrow(model: nn.Module, path: str) -> None:
    """In place. PyTorch's fused encoder paths would bypass it, so they are turned off."""
    attention = model.get_submodule(path)
    attention.__class__ = NarrowAttention
    vars(attention)["_qkv_same_embed_dim"] = False
    for outer, module in model.named_modules():
        if isinstance(module, nn.TransformerEncoder) and path.startswith(outer):
            module.use_nested_tensor = False
