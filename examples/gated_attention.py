"""A gate on each layer's attention, by which a token can turn down what it has gathered (after Qiu et al., 2025).

The gate starts at 1, so the model begins as it was. That makes it fit for --init-from too.
"""

from torch import nn


class Gated(nn.Module):
    def __init__(self, attention, hidden_size):
        super().__init__()
        self.attention = attention
        self.gate = nn.Linear(hidden_size, hidden_size)
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, x, rotation, bounds, kernel):
        return self.attention(x, rotation, bounds, kernel) * 2 * self.gate(x).sigmoid()


def modify(model):
    for layer in model.model.layers:
        layer.self_attn = Gated(layer.self_attn, model.shape.hidden_size)
