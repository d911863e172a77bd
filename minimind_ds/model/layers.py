"""The modules that own a weight. Each declares how it starts, how it is optimized, and how it is saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minimind_ds.model.int8 import int8_linear
from minimind_ds.model.prepacked import linear

# Muon takes the matrices and AdamW the rest. Norms, which biases count as, get no weight decay.
# Routers get plain AdamW, and so does any tensor of more than two dimensions.
Role = Literal["matrices", "embeddings", "norms", "routers"]
Weights = dict[str, Tensor]
INIT_STD = 0.02
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Layer(nn.Module):
    """A module with one `weight`."""

    role: ClassVar[Role]

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.weight_shape = torch.Size(shape)  # ZeRO-3 empties `weight` between uses

    def initial_value(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """What a saved tensor of this layer holds before training."""
        return torch.randn(shape, generator=generator) * INIT_STD

    def saved_shapes(self, path: str) -> dict[str, torch.Size]:
        """The tensors that the weight is saved as, in order, when this module is at `path` in the model."""
        return {f"{path}.weight": self.weight_shape}


class Embedding(Layer):
    """Token ids to vectors."""

    role = "embeddings"

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class RMSNorm(Layer):
    """Root-mean-square normalisation (Zhang and Sennrich, 2019), computed in fp32."""

    role = "norms"

    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size)
        self.eps = eps

    def initial_value(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.ones(shape)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (normed * self.weight).to(x.dtype)


class Linear(Layer):
    """A projection without a bias."""

    role = "matrices"

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs)
        self.adapter: nn.Module | None = None
        self.in_int8 = False

    def forward(self, x: Tensor) -> Tensor:
        output = int8_linear(x, self.weight) if self.in_int8 else linear(x, self.weight)
        return output if self.adapter is None else self.adapter(x, output)


class FusedLinear(Linear):
    """Several projections of one input in one matmul. Each is still saved, and seen by Muon, as its own matrix."""

    def __init__(self, inputs: int, **outputs: int) -> None:
        super().__init__(inputs, sum(outputs.values()))
        self.outputs = outputs

    def saved_shapes(self, path: str) -> dict[str, torch.Size]:
        parent = path.rpartition(".")[0]
        inputs = self.weight_shape[1]
        return {f"{parent}.{name}.weight": torch.Size([rows, inputs]) for name, rows in self.outputs.items()}


class FusedBias(Layer):
    """The biases of a `FusedLinear` beside it."""

    role = "norms"

    def __init__(self, **outputs: int) -> None:
        super().__init__(sum(outputs.values()))
        self.outputs = outputs

    def initial_value(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.zeros(shape)

    def saved_shapes(self, path: str) -> dict[str, torch.Size]:
        return {f"{path.rpartition('.')[0]}.{name}.bias": torch.Size([rows]) for name, rows in self.outputs.items()}

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.weight).to(x.dtype)


@dataclass(frozen=True)
class SavedTensor:
    """One tensor of a model file, and where it lies in a parameter."""

    name: str
    shape: torch.Size
    role: Role
    module: nn.Module
    attribute: str  # the parameter's name in `module`
    offset: int = 0  # in elements, from the start of the parameter

    @property
    def parameter(self) -> nn.Parameter:
        return cast(nn.Parameter, getattr(self.module, self.attribute))

    @property
    def trainable(self) -> bool:
        """False for a frozen weight, which gets no gradient and no optimizer state."""
        return self.parameter.requires_grad

    def view(self, like_parameter: Tensor) -> Tensor:
        """This tensor's part of the parameter, or of its gradient."""
        return like_parameter.detach().view(-1)[self.offset : self.offset + self.shape.numel()].view(self.shape)

    def gradient(self) -> Tensor:
        """Its part of the gradient that autograd has left on the parameter."""
        assert self.parameter.grad is not None
        return self.view(self.parameter.grad)

    def initial_value(self, generator: torch.Generator) -> Tensor:
        assert isinstance(self.module, Layer)
        return self.module.initial_value(self.shape, generator)


def saved_tensors(model: nn.Module) -> Iterator[SavedTensor]:
    """Yields them in the model's order. A parameter that two modules share is saved once, under its first name."""
    for name, parameter in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if not isinstance(module, Layer) or attribute != "weight":
            shape = torch.Size(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 empties it between uses
            yield SavedTensor(name, shape, _role_in_plain_module(module, path, shape), module, attribute)
            continue
        offset = 0
        for saved_name, shape in module.saved_shapes(path).items():
            yield SavedTensor(saved_name, shape, module.role, module, attribute, offset)
            offset += shape.numel()


def _role_in_plain_module(module: nn.Module, path: str, shape: torch.Size) -> Role:
    """For what --model-code has added."""
    if sum(side > 1 for side in shape) < 2:
        return "norms"
    if isinstance(module, nn.Embedding) or path.startswith("lm_head"):
        return "embeddings"
    return "matrices" if len(shape) == 2 else "routers"
