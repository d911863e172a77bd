"""LoRA, DPO, distillation, GRPO and mixtures of experts. `--init-from` brings the 26M model's widths."""

import json
import sys
from dataclasses import replace

import pytest
from helpers import CLI, conversations, pairs, sentences, write_jsonl

from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.model.folder import write_model_folder
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import initial_weights

FLASH = "bf16, varlen attention, compiled"


ENGINES = {"3090": FLASH, "h100": FLASH, "t4": "fp16, plain attention, compiled"}


def model_folder(machine, **changes):
    shape, folder = replace(PRESETS["26m"], **{"layers": 2} | changes), machine.folder / "base"
    folder.mkdir()
    write_model_folder(folder, shape, initial_weights(shape, 0), load_tokenizer(machine.store), [2], {})
    return folder


def distinct_chats():
    return [{"system": str(number)} | chat for number, chat in enumerate(conversations(3000))]


def grpo_flags(machine, base, new_tokens):
    prompts = write_jsonl(
        machine.folder / "prompts.jsonl", [{"prompt": f"{text} {n}"} for n, text in enumerate(sentences(100))]
    )
    reward = machine.folder / "reward.py"
    reward.write_text("def place(completions, **others):\n    return list(range(len(completions)))\n")
    return f"--init-from {base} --data {prompts} --reward {reward}:place --max-new-tokens {new_tokens}"


@pytest.mark.parametrize("card", ENGINES)
def test_every_stage_waits_once_a_step_and_grpo_once_in_many_tokens(machine, card):
    """The other cards are not compiled for, which takes minutes each and which test_training.py does."""
    base, eager = model_folder(machine), "" if card == "3090" else "--no-compile"
    chats = write_jsonl(machine.folder / "chats.jsonl", distinct_chats())
    preferences = write_jsonl(
        machine.folder / "pairs.jsonl",
        [pair | {"prompt": f"{pair['prompt']} {n}"} for n, pair in enumerate(pairs(1000))],
    )
    shared = f"--init-from {base} --max-seq-len 512 --tokens-per-step 4096 {eager}"
    runs = {
        "lora": f"{shared} --data {chats} --lora-rank 16",
        "replay": f"{shared} --data {chats} --replay-weight 1.5",
        "dpo with lora": f"{shared} --data {preferences} --lora-rank 16",
        "dpo": f"{shared} --data {preferences}",
        "distillation": f"{shared} --teacher {base}",
        "grpo": f"{grpo_flags(machine, base, 128)} --kl-weight 0.1 {eager}",
        "on-policy": f"{grpo_flags(machine, base, 128)} --teacher {base} {eager}",
    }
    for name, run in machine.train(runs, card).items():
        run.assert_smooth(ENGINES[card].replace("compiled", "not compiled") if eager else ENGINES[card])
        # In fp16, GRPO samples from a copy of the fp32 masters. Each of their 20 tensors goes to the host and back.
        for_the_copy = 2 * 20 * (card == "t4")
        assert run.most_in_a_step("waits") <= (128 / 8 + for_the_copy if name in ("grpo", "on-policy") else 3)


def test_lora_on_all_8_layers_compiles_no_graph_for_each(machine):
    chats = write_jsonl(machine.folder / "chats.jsonl", distinct_chats())
    flags = (
        f"--init-from {model_folder(machine, layers=8)} --model 26m --data {chats} --lora-rank 16 --batching bucketed"
    )
    run = machine.train({"run": flags})["run"]
    run.assert_smooth(FLASH)
    assert run.counts[-1]["graphs"] < 8


def test_decoding_is_one_graph_and_falls_back_with_a_warning(machine):
    prompts = write_jsonl(machine.folder / "prompts.jsonl", [{"prompt": text} for text in sentences(64)])
    command = [*CLI, "generate", model_folder(machine), "--data", prompts, "--repetition-penalty", 1.2, "--out"]
    output = machine.run([*command, machine.folder / "graph.jsonl"], "h100").stdout
    with_graph = machine.counts()
    assert "CUDA graph" not in output
    output = machine.run([*command, machine.folder / "eager.jsonl"], "h100", NULL_NO_GRAPHS=1).stdout
    assert "decoding with a CUDA graph failed" in output
    # A graph needs no matmul to be launched after its capture. There are 256 tokens, of 9 matmuls each.
    assert with_graph["matmuls"] < 100 < 256 * 9 < machine.counts()["matmuls"] - with_graph["matmuls"]


@pytest.mark.parametrize(("card", "precision"), [("3090", "bf16"), ("t4", "fp16")])
def test_replies_are_written_in_16_bits(machine, card, precision):
    program = f"""
from minimind_ds.generation.loaded_model import LoadedModel
print(LoadedModel("{model_folder(machine)}").precision)
"""
    assert machine.run([sys.executable, "-c", program], card).stdout.splitlines()[-1] == precision


@pytest.mark.parametrize("card", ["3090", "t4"])
def test_a_long_prompt_in_fp32_needs_little_memory(machine, card):
    prompts = write_jsonl(machine.folder / "prompts.jsonl", [{"prompt": " ".join(["a"] * 20_000)}])
    out = machine.folder / "replies.jsonl"
    words = ["--data", prompts, "--precision", "fp32", "--out", out]
    machine.run([*CLI, "generate", model_folder(machine), *words], card, NULL_GB=2)
    assert out.read_text().count("\n") == 1


def test_odd_heads_and_a_batch_that_is_one_position_wide(machine):
    machine.shallow_model.write_text(json.dumps(to_config(replace(PRESETS["26m"], layers=1, head_dim=36))))
    machine.train({"run": "--no-compile"})["run"].assert_smooth("bf16, plain attention, not compiled")
    machine.shallow_model.write_text(json.dumps(to_config(replace(PRESETS["26m"], layers=1))))
    # With BOS and EOS these have 129 positions, so that each leaves a piece of one.
    texts = write_jsonl(machine.folder / "texts.jsonl", [f"{number:0128d}" for number in range(400)])
    flags = f"--data {texts} --tokenizer {machine.store} --max-seq-len 128 --batching bucketed --no-compile"
    machine.train({"narrow": flags})["narrow"].assert_smooth("varlen attention, not compiled")


@pytest.mark.parametrize(("preset", "card"), [("145m-moe", "3090"), ("198m-moe", "3090"), ("198m-moe", "h100")])
def test_experts_compile_whole_and_wait_in_no_layer(machine, preset, card):
    machine.shallow_model.write_text(json.dumps(to_config(replace(PRESETS[preset], layers=1))))
    run = machine.train({"run": ""}, card)["run"]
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


def test_a_table_of_labels_ends_on_its_average(machine):
    rows = [{"question": text, "answer": "yes" if len(text) % 2 else "no"} for text in sentences(16, longest=5)]
    table = write_jsonl(machine.folder / "table.jsonl", rows)
    flags = ["--model", "tiny", "--task", "labels", "--epochs", 10, "--no-compile", "--no-divergence-guard"]
    flags += ["--out", machine.folder / "run"]
    assert "an average of its steps' weights" in machine.run([*CLI, "train", "--data", table, *flags], "t4").stdout
    assert (machine.folder / "run/model/model.safetensors").is_file()


def test_choosing_among_labels(machine):
    prompts = write_jsonl(machine.folder / "prompts.jsonl", [{"prompt": text} for text in sentences(8)])
    (machine.folder / "labels.txt").write_text("the row\nthe model\n词\n")
    words = ["--data", prompts, "--choices", machine.folder / "labels.txt", "--out", machine.folder / "out.jsonl"]
    machine.run([*CLI, "generate", model_folder(machine), *words], "t4")
    assert (machine.folder / "out.jsonl").read_text().count('"raw_score"') == 8
