"""How flags and data choose the objective, and what is refused."""

import pytest
from helpers import conversations, metrics, pairs, resolved, sentences, train, write_jsonl
from stages import STAGES, stage_flags

from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.objectives.preference import DPO
from minimind_ds.report.diagnosis import diagnose
from minimind_ds.run_files import as_columns, read_run


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ("lora", {"init_from": None}, "--lora-rank improves a trained model"),
        ("lora", {"lora_rank": None, "lora_alpha": 2}, "--lora-alpha has no effect without --lora-rank"),
        ("lora", {"dpo_beta": 0.2}, "--dpo-beta is for DPO, which takes preference pairs"),
        ("lora", {"kl_weight": 0}, "--kl-weight has no effect without --reward"),
        ("dpo", {"init_from": None, "model": "tiny"}, "DPO improves a fine-tuned model"),
        ("dpo", {"target_perplexity": 5}, "measures no perplexity"),
        ("grpo", {"group_size": 1}, "none to be compared with"),
        ("grpo", {"steps": None, "tokens": 1000}, "give --steps or --epochs"),
        ("grpo", {"reward": "anwser"}, "not anwser.*answer"),
        ("grpo", {"reward": "gone.py:score"}, "there is no file .*gone.py"),
        ("grpo", {"max_new_tokens": 96}, "would lose 100% of the prompts. Give --max-seq-len 192"),
    ],
)
def test_refusals_leave_nothing(stage_files, tmp_path, stage, changes, message):
    with pytest.raises((InputError, ValueError), match=message):
        train(out=tmp_path / "run", **stage_flags(stage, stage_files) | changes)
    assert not (tmp_path / "run").exists()


def test_pairs_mix_only_with_pairs(stage_files, tmp_path):
    options = stage_flags("dpo", stage_files)
    chats = write_jsonl(tmp_path / "chats.jsonl", conversations(9))
    for changes in ({"valid": chats}, {"data": [options["data"], chats], "data_weights": [1, 1]}):
        with pytest.raises(InputError, match="must all hold preference pairs"):
            train(out=tmp_path / "run", **options | changes)
    more = write_jsonl(tmp_path / "more.jsonl", pairs(9, seed=5))
    train(out=tmp_path / "run", **options | {"data": [options["data"], more], "data_weights": [1, 1]})
    assert metrics(tmp_path / "run")[-1][f"valid_loss/{more}"] < 0.69


def test_a_teacher_with_another_tokenizer_is_refused_by_name(stage_files, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [text.upper() for text in sentences(50)])
    train(other, tmp_path / "stranger", steps=1)
    with pytest.raises(InputError, match=r"--teacher .*stranger has another tokenizer than .*chat"):
        train(out=tmp_path / "run", **stage_flags("distillation", stage_files) | {"teacher": tmp_path / "stranger"})


def test_a_new_student_gets_the_teachers_tokenizer_and_keeps_its_teacher(stage_files, chats, tmp_path):
    train(chats, tmp_path, teacher=stage_files / "chat", steps=2, max_seq_len=None)
    assert load_tokenizer(tmp_path / "model").fingerprint == load_tokenizer(stage_files / "chat/model").fingerprint
    assert resolved(chats, tmp_path, max_seq_len=None).config.objective == "distillation"
    with pytest.raises(InputError, match="teacher was"):
        resolved(chats, tmp_path, teacher=stage_files / "pretrained", max_seq_len=None)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits_equal_models_still_agree(stage_files, tmp_path, precision):
    shared = {"precision": precision, "steps": 1}
    train(out=tmp_path / "kl", **stage_flags("distillation", stage_files) | shared | {"teacher": stage_files / "chat"})
    assert 0 <= metrics(tmp_path / "kl", "kl")[0] < 1e-4
    train(out=tmp_path / "dpo", **stage_flags("dpo", stage_files) | shared)
    assert metrics(tmp_path / "dpo", "loss")[0] == pytest.approx(0.6931, abs=1e-3)
    assert read_run(tmp_path / "dpo")["settings"]["grad_norm_warning"] == 100


@pytest.mark.parametrize("stage", ["dpo", "dpo with lora"])
def test_eval_gives_the_runs_own_figures_on_pairs(stage_files, tmp_path, cli, stage):
    valid = write_jsonl(tmp_path / "valid.jsonl", pairs(10, seed=7))
    train(out=tmp_path / "run", **stage_flags(stage, stage_files), valid=valid, dpo_beta=0.3)
    figures = cli("eval", tmp_path / "run", "--data", valid, "--json")
    for name in ("loss", "reward_margin", "reward_accuracy"):
        assert figures[name] == pytest.approx(metrics(tmp_path / "run")[-1][f"valid_{name}"], rel=1e-4)
    assert figures["reward_accuracy"] == 1
    itself = cli("eval", tmp_path / "run", "--data", valid, "--reference", tmp_path / "run", "--json")
    assert itself["reward_margin"] == 0


@pytest.mark.parametrize("stage", STAGES)
def test_plan_agrees_with_the_bare_command(stage_files, tmp_path, cli, stage):
    chosen_for_us = ("tokens_per_step", "optimizer", "lr", "warmup_steps", "steps", "model")
    options = {name: value for name, value in stage_flags(stage, stage_files).items() if name not in chosen_for_us}
    words = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    plan = cli("plan", *words, "--card", "3090", "--json")
    train(out=tmp_path, **options, model=None, stop_after=1)
    settled = read_run(tmp_path)["settings"]
    assert (plan["tokens_per_step"], plan["lr"]) == (settled["tokens_per_step"], settled["lr"])
    assert ("frozen model" in plan["memory_bytes"]) == ("lora" not in stage)
    assert (plan["trainable_parameters"] < plan["parameters"]) == ("lora" in stage)
    assert (plan["estimated_seconds"] is None) == ("grpo" in stage or stage == "on-policy")


def test_dpo_that_stays_at_its_first_loss_is_named():
    def troubles(last_loss):
        records = [
            {"step": step, "loss": 0.6931 if step < 20 else last_loss, "reward_accuracy": 0.5} for step in range(40)
        ]
        return [name for name, _ in diagnose(as_columns(records), DPO)]

    assert (troubles(0.6929), troubles(0.5)) == (["No preference learnt"], [])
