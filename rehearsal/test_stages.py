"""LoRA, DPO, distillation, GRPO and mixtures of experts. `--init-from` brings the 26M model's widths."""

import json
from dataclasses import replace

import pytest
from helpers import conversations, pairs, sentences, write_jsonl

from minimind_ds.data.tokenize.tokenizer import load_tokenizer
from minimind_ds.model.folder import write_model_folder
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import initial_weights

FLASH = "bf16, varlen attention, compiled"


@pytest.fixture
def base(machine):
    shape, folder = replace(PRESETS["26m"], layers=2), machine.folder / "base"
    folder.mkdir()
    write_model_folder(folder, shape, initial_weights(shape, 0), load_tokenizer(machine.store), [2], {})
    return folder


def test_lora_dpo_and_distillation_wait_once_a_step(machine, base):
    chats = write_jsonl(machine.folder / "chats.jsonl", conversations(3000))
    preferences = write_jsonl(machine.folder / "pairs.jsonl", pairs(1000))
    shared = f"--init-from {base} --max-seq-len 512 --tokens-per-step 4096"
    runs = {
        "lora": f"{shared} --data {chats} --lora-rank 16",
        "dpo with lora": f"{shared} --data {preferences} --lora-rank 16",
        "dpo": f"{shared} --data {preferences}",
        "distillation": f"{shared} --teacher {base}",
    }
    for run in machine.train(runs).values():
        run.assert_smooth(FLASH)
        assert run.most_in_a_step("waits") <= 3


def test_grpo_waits_only_for_its_tokens(machine, base):
    prompts = write_jsonl(machine.folder / "prompts.jsonl", [{"prompt": text} for text in sentences(100)])
    reward = machine.folder / "reward.py"
    reward.write_text("def place(completions, **others):\n    return list(range(len(completions)))\n")
    flags = f"--init-from {base} --data {prompts} --reward {reward}:place --max-new-tokens 8 --kl-weight 0.1"
    run = machine.train({"run": flags})["run"]
    run.assert_smooth(FLASH)
    assert run.most_in_a_step("waits") <= 3 * 8 + 6


@pytest.mark.parametrize("preset", ["145m-moe", "198m-moe"])
def test_experts_compile_whole_and_wait_in_no_layer(machine, preset):
    machine.shallow_model.write_text(json.dumps(to_config(replace(PRESETS[preset], layers=1))))
    run = machine.train({"run": ""})["run"]
    run.assert_smooth(FLASH)
    assert run.most_in_a_step("waits") == 1


def test_experts_with_changing_shapes_in_fp16_and_at_stage_3(machine):
    machine.shallow_model.write_text(json.dumps(to_config(replace(PRESETS["198m-moe"], layers=1))))
    engines = {
        "--batching bucketed --stop-after 12": FLASH,
        "--deepspeed-config zero2_fp16.json": "fp16, varlen attention, compiled",
        "--deepspeed-config zero3.json": "bf16, varlen attention, not compiled",
    }
    runs = machine.train({str(number): flags for number, flags in enumerate(engines)})
    for run, engine in zip(runs.values(), engines.values(), strict=True):
        run.assert_smooth(engine)
