"""A feed-forward layer with a squared ReLU (So et al., 2021) in place of SwiGLU, and with as many parameters.

minimind-ds train --data corpus.jsonl --model demo --model-code examples/squared_relu.py --out runs/relu
"""

from torch import nn


class SquaredReLU(nn.Module):
    def __init__(self, hidden_size, width):
        super().__init__()
        self.up_proj = nn.Linear(hidden_size, width, bias=False)
        self.down_proj = nn.Linear(width, hidden_size, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu().square())


def modify(model):
    width = model.shape.intermediate_size * 3 // 2  # two matrices take the place of three
    for layer in model.model.layers:
        layer.mlp = SquaredReLU(model.shape.hidden_size, width)
