"""A --model-code file with one change of each kind."""

from collections import OrderedDict

import torch
from torch import nn


class Gated(nn.Module):
    def __init__(self, attention, size):
        super().__init__()
        self.attention, self.gate = attention, nn.Linear(size, size)
        self.strength = nn.Parameter(torch.tensor(0.5))
        self.mixers = nn.Parameter(torch.randn(2, size, size) / size)
        self.register_buffer("signs", torch.arange(size) % 2 * 2.0 - 1, persistent=False)

    def forward(self, x, *context):
        gate = self.gate(x) + x @ self.mixers.sum(0) * self.signs
        return self.attention(x, *context) * (self.strength * gate).sigmoid()


class SoftCap(nn.Module):
    def forward(self, logits):
        return 15 * (logits / 15).tanh()


def modify(model):
    size, (first, second) = model.shape.hidden_size, model.model.layers
    first.self_attn = Gated(first.self_attn, size)
    parts = {"up_proj": nn.Linear(size, 48, bias=False), "act": nn.GELU(), "out": nn.Linear(48, size)}
    first.mlp = nn.Sequential(OrderedDict(parts))
    second.input_layernorm = nn.LayerNorm(size)
    second.self_attn.o_proj.weight.zero_()
    model.lm_head = nn.Sequential(model.lm_head, SoftCap())
