import json
import shutil

import pytest
import torch
from helpers import final_weights, metrics, same_weights, train
from stages import stage_flags
from transformers import AutoModelForCausalLM

from minimind_ds.errors import InputError
from minimind_ds.model.adapters import read_adapters
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.folder import open_model
from minimind_ds.model.transformer import Transformer

peft = pytest.importorskip("peft")
TOKENS = torch.arange(5, 25)[None]


def our_logits(name):
    saved = open_model(name)
    model = Transformer(saved.shape, saved.weights())
    return model.lm_head(model(TOKENS, DocumentBounds(torch.arange(20)[None])))


@pytest.fixture(scope="module")
def run(stage_files, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    train(
        out=out,
        **stage_flags("lora", stage_files) | {"steps": 6, "save_every": 2, "lora_targets": ["v_proj", "down_proj"]},
    )
    return out


def test_only_the_targets_change_and_checkpoints_hold_only_adapters(run, stage_files):
    base = final_weights(stage_files / "chat")
    changed = {name.split(".")[-2] for name, tensor in final_weights(run).items() if not tensor.equal(base[name])}
    assert changed == {"v_proj", "down_proj"}
    assert sorted(path.parent.name for path in run.glob("**/model.safetensors")) == ["base", "model"]


def test_peft_and_the_merged_model_give_the_same_logits(run):
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")(TOKENS).logits
    for name in (run, run / "adapter", run / "checkpoints/step-6"):
        torch.testing.assert_close(our_logits(name), theirs, atol=1e-4, rtol=1e-4)


def test_every_command_takes_a_peft_folder(run, stage_files, tmp_path, cli):
    adapter, chats = run / "adapter", stage_files / "chats.jsonl"
    assert cli("eval", adapter, "--data", chats, "--json") == cli("eval", run / "model", "--data", chats, "--json")
    greedy = ("--prompt", "the model", "--temperature", 0, "--max-new-tokens", 8)
    assert cli("generate", adapter, *greedy) == cli("generate", run / "model", *greedy)
    for name in ("adapter", "model"):
        cli("export", run / name, "--format", "gguf", "--out", tmp_path / f"{name}/one.gguf")
    assert (tmp_path / "adapter/one.gguf").stat().st_size == (tmp_path / "model/one.gguf").stat().st_size
    train(out=tmp_path / "next", **stage_flags("lora", stage_files) | {"init_from": adapter})
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "next/adapter")(TOKENS).logits
    torch.testing.assert_close(our_logits(tmp_path / "next"), theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_an_adapter_made_by_peft_is_exact_or_refused(stage_files, tmp_path, options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(stage_files / "chat/model"), config)
    model.save_pretrained(tmp_path)
    if "use_dora" in options:
        with pytest.raises(InputError, match="use_dora is not plain LoRA"):
            open_model(tmp_path)
    else:
        torch.testing.assert_close(our_logits(tmp_path), model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stage", ["lora", "dpo"])
def test_a_run_outlives_its_base(stage_files, chats, tmp_path, stage):
    base = shutil.copytree(stage_files / "chat", tmp_path / "base", symlinks=True)
    options = stage_flags(stage, stage_files) | {"init_from": base, "steps": 6}
    train(out=tmp_path / "straight", **options)
    train(out=tmp_path / "run", **options, stop_after=2)
    written = (tmp_path / "run/base/model.safetensors").stat().st_mtime_ns

    train(chats, base, model=None, max_seq_len=96, steps=33)
    train(out=tmp_path / "run", **options, stop_after=4)
    other = base.rename(tmp_path / "trained on")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="other initial weights than"):
        train(out=moved, **options | {"init_from": other})
    train(out=moved, **options)
    assert metrics(moved, "loss") == metrics(tmp_path / "straight", "loss")
    assert same_weights(moved, tmp_path / "straight")
    assert (moved / "base/model.safetensors").stat().st_mtime_ns == written


def test_a_damaged_copy_of_the_base_is_made_anew(stage_files, tmp_path):
    options = stage_flags("lora", stage_files)
    train(out=tmp_path / "run", **options, stop_after=1)
    (tmp_path / "run/base/model.safetensors").write_bytes(b"cut off")
    assert train(out=tmp_path / "run", **options).status == "finished"
    assert open_model(tmp_path / "run/adapter").base.path == tmp_path / "run/base"


def test_an_adapter_on_another_base_is_refused(run, stage_files, tmp_path):
    adapter = shutil.copytree(run / "adapter", tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(stage_files / "pretrained/model")
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"is not the model that .* was trained on"):
        open_model(adapter)


def test_a_resume_keeps_the_rank(run, stage_files):
    with pytest.raises(InputError, match="lora_rank was 4 and is now 8"):
        train(out=run, **stage_flags("lora", stage_files) | {"lora_rank": 8, "steps": 9})


def test_muon_gives_the_narrow_matrix_an_update_of_the_usual_size(stage_files, tmp_path):
    train(out=tmp_path, **stage_flags("lora", stage_files) | {"optimizer": "muon", "steps": 1, "lr": 0.01})
    for name, tensor in read_adapters(tmp_path / "adapter").items():
        if "lora_B" in name:
            assert 0.1 < tensor.square().mean().sqrt() / 0.01 < 0.3


def test_a_neighbour_called_base_is_not_its_base(run, stage_files, tmp_path, cli):
    cli("export", stage_files / "pretrained", "--out", tmp_path / "base")
    assert open_model(shutil.copytree(run / "adapter", tmp_path / "adapter")).base.path == run / "base"
