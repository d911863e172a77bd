import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import VARIANTS, lively

from minimind_ds.data.sample.collate import LONGEST_PADDING, batch_of
from minimind_ds.data.sample.examples import Segment
from minimind_ds.errors import InputError
from minimind_ds.model import attention
from minimind_ds.model.folder import open_model, write_model_folder
from minimind_ds.model.hf_config import read_shape, to_config
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.shape import ARCHITECTURES
from minimind_ds.model.transformer import ComputePath, Transformer, initial_weights, tensor_shapes

TINY = PRESETS["tiny"]


def logits(model, inputs, positions=None, boundaries=None):
    positions = torch.arange(inputs.shape[1]).expand_as(inputs) if positions is None else positions
    return model.lm_head(model(inputs, attention.DocumentBounds(positions, boundaries)))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("26m", 25_829_888),
        ("64m", 63_912_192),
        ("104m", 104_030_976),
        ("145m-moe", 145_029_760),
        ("198m-moe", 198_416_640),
    ],
)
def test_parameter_counts(name, count):
    assert PRESETS[name].parameters == sum(size.numel() for size in tensor_shapes(PRESETS[name]).values()) == count


@pytest.mark.parametrize(
    "changes",
    [{}, {"architecture": "qwen3", "head_dim": 16, "eps": 1e-6}, {"tied_embeddings": False}, *VARIANTS.values()],
)
def test_logits_are_transformers_in_both_directions(tmp_path, tokenizer, changes):
    transformers = pytest.importorskip("transformers")
    shape = replace(TINY, **changes)
    write_model_folder(tmp_path, shape, lively(shape), tokenizer, [2], {})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(theirs).__name__ == ARCHITECTURES[shape.architecture].transformers_class
    assert theirs.num_parameters() == shape.parameters
    theirs.save_pretrained(tmp_path / "again", max_shard_size="50KB")
    saved, inputs = open_model(tmp_path / "again"), torch.randint(512, (2, 100))
    assert saved.shape == shape
    torch.testing.assert_close(
        logits(Transformer(shape, saved.weights()), inputs), theirs(inputs).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("kernel", "device"),
    [
        (attention.plain, "cpu"),
        (attention.matmul, "cpu"),
        (attention.by_document, "cpu"),
        pytest.param(attention.varlen, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_editing_a_document_leaves_its_neighbours_unchanged(kernel, device):
    model = Transformer(TINY, lively(TINY)).to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    model.use(ComputePath(kernel))
    positions = torch.cat([torch.arange(n) for n in (100, 200, 212)])[None].to(device)
    boundaries = torch.tensor([0, 100, 300, 512, 512], dtype=torch.int32, device=device)
    inputs = torch.randint(512, (1, 512), device=device)
    edited = inputs.clone()
    edited[0, 100:300] = 7
    changed = (logits(model, inputs, positions, boundaries) != logits(model, edited, positions, boundaries)).any(-1)[0]
    assert changed.nonzero().flatten().tolist() == list(range(100, 300))


@pytest.mark.parametrize("kernel", [attention.matmul, attention.by_document])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_the_cpus_kernels_give_the_plain_ones_output_and_gradients(kernel, dtype, tolerance):
    """One row is all padding, and another has a long stretch of it."""
    rows = [[Segment(*np.zeros((2, length), int)) for length in row] for row in ([1, 700, 2, 397], [], [30, 5])]
    batch, generator = batch_of(rows, 3, 1100), torch.Generator().manual_seed(0)
    assert batch.offsets.diff()[4:].max() == LONGEST_PADDING
    *inputs, upstream = (torch.randn(3, 1100, heads, 16, generator=generator).to(dtype) for heads in (4, 2, 2, 4))

    def results(of, kind):
        leaves = [tensor.to(kind, copy=True).requires_grad_() for tensor in inputs]
        output = of(*leaves, attention.DocumentBounds(batch.positions, batch.offsets))
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(kind))

    for got, wanted in zip(results(kernel, dtype), results(attention.plain, torch.float32), strict=True):
        assert (got - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("name", ["26m", "64m"])
def test_the_cuda_kernels_call_on_meta_tensors(name):
    shape = PRESETS[name]
    queries, keys, values = inputs = [
        torch.empty(2, 512, heads, shape.head_dim, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    ]
    bounds = attention.DocumentBounds(
        torch.empty(2, 512, device="meta"), torch.empty(64, device="meta", dtype=torch.int32)
    )
    output = torch.compile(attention.varlen, backend="aot_eager", fullgraph=True)(queries, keys, values, bounds)
    assert output.shape == queries.shape
    assert [gradient.shape for gradient in torch.autograd.grad(output.sum(), inputs)] == [t.shape for t in inputs]


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gpt2"},
        {"attention_bias": True},
        {"rope_scaling": {"rope_type": "longrope"}},
        {"norm_topk_prob": False, "model_type": "qwen3_moe"},
        {"hidden_size": "wide"},
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(to_config(TINY) | change))
    with pytest.raises(InputError, match=next(iter(change)).removesuffix("_scaling")):
        read_shape(tmp_path / "config.json")


class RunsCode:
    def __reduce__(self):
        return (print, ("ran",))


def test_a_pth_is_read_strictly_and_runs_no_code(tmp_path, capsys):
    shape = replace(TINY, architecture="qwen3", eps=1e-6)
    weights, path = initial_weights(shape, 0), tmp_path / "model.pth"
    torch.save(weights, path)
    assert open_model(path).shape == shape
    for content, message in (
        (weights | {"model.extra": torch.ones(1)}, "model.extra is unknown"),
        (weights | {"model.layers.0.mlp.gate.weight": torch.ones(1)}, "it has no .*experts"),
        (RunsCode(), "no code in it was run"),
    ):
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            open_model(path).weights()
    assert not capsys.readouterr().out


def test_attention_by_document_takes_mixed_types_and_any_strides():
    """A user's code may hand it such tensors."""
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(1, 40, 16, 2, generator=generator).transpose(2, 3) for _ in range(3))
    bounds = attention.DocumentBounds(torch.arange(40)[None] % 20, torch.tensor([0, 20, 40]))
    wanted = attention.plain(queries, keys, values, bounds)
    torch.testing.assert_close(attention.by_document(queries, keys, values, bounds), wanted)
    rounded = attention.by_document(queries, keys, values.bfloat16(), bounds)
    assert (rounded - wanted).norm() < 0.02 * wanted.norm()
