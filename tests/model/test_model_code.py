"""Models of other sizes, and models that a user's file has changed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, built_once, final_weights, metrics, on_ranks, resolved, same_weights, train
from stages import stage_flags

from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.errors import InputError
from minimind_ds.model import attention
from minimind_ds.model.code import allow
from minimind_ds.model.presets import PRESETS, resized
from minimind_ds.model.transformer import ComputePath, Transformer, initial_weights

EVERY_CHANGE = Path(__file__).with_name("every_change.py")
GATE, RELU = ROOT / "examples/gated_attention.py", ROOT / "examples/squared_relu.py"
RUN = {"model_code": EVERY_CHANGE, "steps": 4, "tokens_per_step": 192, "lr": 1e-2}
AROUND_THE_MLP = """
import torch
from torch import nn

class Around(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.share = mlp, nn.Parameter(torch.zeros(()))
        {setup}

    def forward(self, x):
        return self.mlp(x) + self.share * ({term})

def modify(model):
    model.model.layers[1].mlp = Around(model.model.layers[1].mlp)
"""
TOKEN_SHIFT = """
from torch import nn

class Shifted(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x, rotation, bounds, kernel):
        return self.attention(x, rotation, bounds, kernel) + x.roll(1, 1) * (bounds.positions > 0)[..., None]

def modify(model):
    model.model.layers[0].self_attn = Shifted(model.model.layers[0].self_attn)
"""
WINDOW = """
from torch import nn

class Windowed(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x, rotation, bounds, kernel):
        return self.attention(x, rotation, bounds._replace(positions=bounds.positions.clamp(max=4)), kernel)

def modify(model):
    model.model.layers[0].self_attn = Windowed(model.model.layers[0].self_attn)
"""


@pytest.fixture(scope="module")
def changed(corpus, tmp_path_factory):
    return built_once(tmp_path_factory, "changed", lambda folder: train(corpus, folder / "run", **RUN)) / "run"


def test_sizes_follow_miniminds_rules(corpus, cli, tmp_path):
    assert resized(PRESETS["26m"], 768, 16) == PRESETS["104m"]
    for name in ("64m", "145m-moe", "198m-moe"):
        assert resized(resized(PRESETS[name], 256, None), PRESETS[name].hidden_size, None) == PRESETS[name]
    planned = cli("plan", "--model", "tiny", "--hidden_size", 48, "--num-hidden-layers", 3, "--json")["parameters"]
    train(corpus, tmp_path, hidden_size=48, num_hidden_layers=3, steps=2, stop_after=1)
    train(corpus, tmp_path)
    assert sum(tensor.numel() for tensor in final_weights(tmp_path).values()) == planned
    with pytest.raises(InputError, match="hidden_size was 48 and is now 64"):
        resolved(corpus, tmp_path, hidden_size=64)
    with pytest.raises(InputError, match="is not the shape of"):
        resolved(corpus, tmp_path / "more", init_from=tmp_path, model=None, hidden_size=64)
    with pytest.raises(InputError, match="multiple of 8"):
        resolved(corpus, tmp_path / "odd", hidden_size=50)


def test_all_parameters_are_trained_counted_saved_and_resumed(changed, corpus, cli, tmp_path):
    first, last = resolved(corpus, tmp_path, **RUN).first_weights(), final_weights(changed)
    assert not first["model.layers.1.self_attn.o_proj.weight"].any()
    assert first.keys() == last.keys() and not [name for name in first if torch.equal(first[name], last[name])]
    planned = cli("plan", "--model", "tiny", "--model-code", EVERY_CHANGE, "--json")["parameters"]
    assert planned == sum(tensor.numel() for tensor in last.values())
    train(corpus, tmp_path, stop_after=2, **RUN)
    train(corpus, tmp_path)
    assert same_weights(tmp_path, changed)


def train_on_layouts(corpus, folder):
    for zero, batching in ((1, "bucketed"), (2, "packed"), (3, "padded")):
        layout = {"deepspeed_config": f"zero{zero}.json", "batching": batching, "micro_batch_size": 2}
        train(corpus, Path(folder) / str(zero), **RUN | layout)


def test_the_update_is_the_same_on_any_layout(changed, corpus, tmp_path):
    on_ranks(2, train_on_layouts, corpus, tmp_path)
    for zero in "123":
        assert metrics(tmp_path / zero, "loss") == pytest.approx(metrics(changed, "loss"), abs=1e-5)
        torch.testing.assert_close(final_weights(tmp_path / zero), final_weights(changed), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stage", ["dpo", "grpo with lora", "distillation"])
def test_the_later_stages_take_it(changed, stage_files, tmp_path, stage):
    options = stage_flags(stage, stage_files) | {"init_from": changed, "model_code": EVERY_CHANGE}
    train(out=tmp_path, **options, stop_after=1)
    assert first_step_errors(tmp_path).gradient < 1e-4
    train(out=tmp_path, **options, divergence_guard=False)
    assert final_weights(tmp_path).keys() == final_weights(changed).keys()
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(final_weights(tmp_path)[name], final_weights(changed)[name])


def test_a_trained_model_can_be_changed(trained_run, corpus, tmp_path):
    for name, code in (("plain", None), ("gated", GATE)):
        train(corpus, tmp_path / name, init_from=trained_run, model_code=code, steps=2, stop_after=1)
    assert metrics(tmp_path / "gated", "loss") == pytest.approx(metrics(tmp_path / "plain", "loss"), abs=1e-6)
    with pytest.raises(InputError, match="untrained"):
        resolved(corpus, tmp_path / "lora", init_from=trained_run, model_code=GATE, lora_rank=2)


def test_nothing_computes_another_model_in_its_place(changed, corpus, cli, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaForCausalLM

    folder = shutil.copytree(changed / "model", tmp_path / "model")
    (folder / "model_code.py").write_text(f"open({str(tmp_path / 'was run')!r}, 'w')")
    for command in (["generate"], ["eval", "--data", corpus], ["generate", "--model-code", RELU]):
        with pytest.raises(InputError, match="changed by a file of code"):
            cli(command[0], folder, *command[1:])
    for flags in ({"init_from": folder}, {"teacher": folder}, {"init_from": folder, "model_code": RELU}):
        with pytest.raises(InputError, match="changed by a file of code"):
            resolved(corpus, tmp_path / "run", **flags)
    with pytest.raises(InputError, match="not the file that it began with"):
        resolved(corpus, changed, model_code=RELU)
    for out in ("a.gguf", "a.pth", "hf"):
        with pytest.raises(InputError, match="changed by --model-code"):
            cli("export", folder, "--out", tmp_path / out)
    for loader in (AutoModelForCausalLM, LlamaForCausalLM):
        with pytest.raises((ValueError, KeyError), match="model_code"):
            loader.from_pretrained(folder)
    assert not (tmp_path / "was run").exists()


def test_the_file_may_move_and_be_saved_on_windows(changed, corpus, cli, tmp_path):
    moved = tmp_path / "my model.v2.py"
    moved.write_text((changed / "model/model_code.py").read_text(), encoding="utf-8-sig", newline="\r\n")
    losses = [cli("eval", changed, "--data", corpus, "--model-code", one, "--json") for one in (moved, EVERY_CHANGE)]
    assert losses[0] == losses[1]
    assert cli("generate", changed, "--prompt", "the", "--max-new-tokens", 3, "--model-code", moved).startswith("the")


@pytest.mark.parametrize(
    ("setup", "term", "message"),
    [
        ("", "x.roll(-1, 1)", "sees later ones"),
        ("", "x.cumsum(1)", "sees other documents"),
        ("", "x.mean(0)", "sees other documents"),
        ("", "x * torch.arange(x.shape[1])[:, None]", "its place in the row"),
        ("self.drop = nn.Dropout()", "self.drop(x)", "random numbers"),
        ("self.norm = nn.BatchNorm1d(32)", "self.norm(x.mT).mT", "running_mean changes"),
        ("self.register_buffer('noise', torch.randn(32))", "x * self.noise", "outside of its parameters"),
        ("self.gain = float(mlp.down_proj.weight.std()) * 500", "x * self.gain", "outside of its parameters"),
        ("self.spare = nn.Linear(2, 2)", "x", r"spare\.weight gets no gradient"),
        ("", "x @ x", "line 12: RuntimeError"),
        ("nn.Nothing()", "x", "line 9: AttributeError"),
        ("(", "x", "SyntaxError"),
    ],
)
def test_a_faulty_change_is_named_before_step_1(corpus, tmp_path, setup, term, message):
    (tmp_path / "faulty.py").write_text(AROUND_THE_MLP.format(setup=setup, term=term))
    with pytest.raises(InputError, match=message):
        resolved(corpus, tmp_path / "run", model_code=tmp_path / "faulty.py")


def test_a_change_that_the_cache_cannot_serve_trains_and_does_not_write(corpus, cli, tmp_path):
    (code := tmp_path / "shift.py").write_text(TOKEN_SHIFT)
    train(corpus, tmp_path / "run", model_code=code, steps=2)
    assert json.loads((tmp_path / "run/model/config.json").read_text())["model_code"]["can_decode"] is False
    with pytest.raises(InputError, match="cannot write text"):
        cli("generate", tmp_path / "run", "--model-code", code)
    with pytest.raises(InputError, match="cannot write text"):
        resolved(corpus, tmp_path / "other", model_code=code, log_samples=True)


def test_a_window_holds_also_for_a_kernel_that_goes_by_the_documents(tmp_path):
    (tmp_path / "window.py").write_text(WINDOW)
    shape, inputs = replace(PRESETS["tiny"], code=allow([tmp_path / "window.py"])[0]), torch.arange(40)[None]
    bounds = attention.DocumentBounds(inputs % 20, torch.tensor([0, 20, 40]))
    model = Transformer(shape, initial_weights(shape, 0))
    wanted = model(inputs, bounds)
    model.use(ComputePath(attention.by_document))
    torch.testing.assert_close(model(inputs, bounds), wanted)
    traced = torch.compile(model, backend="eager")
    torch.testing.assert_close(traced(inputs, bounds), wanted)
