"""GRPO through a tool keeps what every stage promises."""

from pathlib import Path

import pytest
from helpers import SEED, metrics, on_ranks, same_weights, train
from stages import tool_flags

from minimind_ds import TrainSettings, run_training
from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.errors import InputError, RunError


def on_other_layouts(files, folder):
    for zero, batching in ((2, "bucketed"), (3, "packed")):
        layout = {"deepspeed_config": f"zero{zero}.json", "batching": batching, "micro_batch_size": 1}
        train(out=Path(folder) / str(zero), **tool_flags(files), **layout)


def test_the_same_update_on_any_layout_and_after_a_stop(tool_files, tmp_path):
    options = tool_flags(tool_files)
    train(out=tmp_path / "whole", **options, valid=tool_files / "last.jsonl")
    assert min(metrics(tmp_path / "whole", "tool_calls")) > 0.5 and metrics(tmp_path / "whole", "grad_norm")[0] > 0

    train(out=tmp_path / "parts", **options, stop_after=1, log_samples=True, valid=tool_files / "last.jsonl")
    assert first_step_errors(tmp_path / "parts").gradient < 1e-5
    with pytest.raises(InputError, match="max_turns was not set and is now 2"):
        train(out=tmp_path / "parts", **options, max_turns=2)
    run_training(TrainSettings(out=tmp_path / "parts"))
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    page = (tmp_path / "parts/report.html").read_text()
    assert all(words in page for words in ("Tool calls a reply", "Tool calls that failed", "&lt;tool_response&gt;"))

    on_ranks(2, on_other_layouts, tool_files, tmp_path)
    for zero in "23":
        for key in ("reward", "grad_norm", "tokens", "tool_calls"):
            assert metrics(tmp_path / zero, key) == pytest.approx(metrics(tmp_path / "whole", key), rel=1e-4)


def test_the_held_out_reward_is_evals(tool_files, tmp_path, cli):
    prompts = tool_files / "last.jsonl"
    train(out=tmp_path, **tool_flags(tool_files), valid=prompts)
    flags = ["--reward", "answer", "--tools", "calculator", "--samples", 4, "--max-new-tokens", 70, "--json"]
    figures = cli("eval", tmp_path / "checkpoints/step-2", "--data", prompts, "--seed", SEED, *flags)
    for key in ("reward", "reply_tokens", "tool_calls", "cut_share"):
        assert figures[key] == pytest.approx(metrics(tmp_path)[-1][f"valid_{key}"])


def test_a_model_that_stops_calling_its_tool_fails_the_run(tool_files, tmp_path):
    with pytest.raises(RunError, match="reward"):
        train(out=tmp_path, **tool_flags(tool_files) | {"lr": 0.3, "steps": 7}, valid=tool_files / "last.jsonl")


def test_rewards_get_whole_episodes(tool_files, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def used(prompts, completions, **others):\n"
        "    assert prompts[0][-1]['role'] == 'user'\n"
        "    return [sum(len(turn.get('tool_calls', [])) for turn in episode[:-1]) for episode in completions]\n"
    )
    train(out=tmp_path / "run", **tool_flags(tool_files) | {"reward": f"{tmp_path}/mine.py:used", "stop_after": 1})
    assert 0.5 < metrics(tmp_path / "run")[0]["reward"] <= metrics(tmp_path / "run")[0]["tool_calls"]
