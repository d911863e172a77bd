"""What each release stored opens whole, and its stopped runs finish. That release's own code wrote the fixtures."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from helpers import ROOT, metrics, resolved, sentences, train, write_jsonl
from safetensors.torch import load_file

from minimind_ds import TrainSettings, run_training
from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.run_files import read_run
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runs.merge import Invocation, merge
from minimind_ds.runs.migrate import migrate, settings_in_old_run_json
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.train.checkpoint.saver import Saver

FIXTURES = ROOT / "tests/fixtures"
IN_TODAYS_ORDER = [f"format-3/{name}" for name in ("text", "mixture", "table", "dpo", "distillation", "grpo")]
IN_TODAYS_ORDER += [f"format-2/{name}" for name in ("experts", "lora", "grpo")]
IN_ANOTHER_ORDER = ["format-1/chat/run", "format-1/two-ranks/run", "format-2/mixture", "format-2/dpo"]
IN_ANOTHER_ORDER += ["format-3/first-recipe"]
NOTICE = "an earlier release began this run"


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Goes into a copy of the folder that a run was started in, and returns the run's name there."""

    def enter(run):
        folder = FIXTURES / run
        monkeypatch.chdir(shutil.copytree(folder.parent, tmp_path / "copy", symlinks=True))
        return folder.name

    return enter


@pytest.mark.parametrize("run", IN_TODAYS_ORDER + IN_ANOTHER_ORDER)
def test_a_stopped_run_keeps_all_that_it_had_and_finishes(run, copy_of, monkeypatch, capsys):
    name, stored = copy_of(run), FIXTURES / run / "checkpoints/step-3"
    then, curves = json.loads((stored / "state.json").read_text())["state"], metrics(name)
    loaded, load = {}, Saver.load

    def watched_load(saver, checkpoint):
        load(saver, checkpoint)
        loaded.setdefault("tensors", saver._engine.trainable_weights() | saver._engine.moments())

    monkeypatch.setattr(Saver, "load", watched_load)
    assert open_model(name).weights()
    assert run_training(TrainSettings(out=name, resume="require", stop_after=4)).step == 4
    on_disk = read_checkpoint(stored).tensors()
    assert load_file(stored / "optimizer.safetensors").keys() - loaded["tensors"].keys() == {"random_state"}
    assert all(torch.equal(tensor, on_disk[key]) for key, tensor in loaded["tensors"].items())

    now = read_checkpoint(Path(name, "checkpoints/step-4")).state
    recipe = json.loads(json.dumps(asdict(now.config.recipe)))
    assert [key for key, value in then["recipe"].items() if recipe.get(key, "gone") != value] in ([], ["version"])
    assert (now.config.rows_per_step, now.config.seed) == (then["rows_per_step"], then["identity"]["seed"])
    assert (now.updates, now.tokens > then["tokens"]) == (4, True)

    assert run_training(TrainSettings(out=name)).status == "finished"
    assert metrics(name)[:3] == curves
    assert min(metrics(name, "lr")) > 0
    assert capsys.readouterr().err.count(NOTICE) == (run in IN_ANOTHER_ORDER)
    if run in IN_TODAYS_ORDER and "format-2/grpo" not in run:  # that release seeded its replies otherwise
        expected = json.loads((stored.parents[2] / "expected.json").read_text())[name]
        assert metrics(name, "tokens") == expected["tokens"]
        if run.startswith("format-3"):
            for key in ("loss", "grad_norm", "lr"):
                assert metrics(name, key) == pytest.approx(expected[key], rel=1e-4, abs=1e-5), key


def test_a_run_on_a_store_without_checksums_finishes(copy_of):
    name = copy_of("format-1/run")
    assert train("store", name, model=None, seed=None, resume="require").status == "finished"


def test_a_run_in_another_order_still_ends_with_its_epochs(copy_of):
    name = copy_of("format-3/first-recipe")
    run_training(TrainSettings(out=name))
    expected = json.loads((FIXTURES / "format-3/expected.json").read_text())[name]
    assert sum(metrics(name, "tokens")) == pytest.approx(sum(expected["tokens"]), rel=0.05)


def test_dpo_keeps_the_weight_of_its_release():
    weights = [
        read_checkpoint(FIXTURES / f"format-{number}/dpo/checkpoints/step-3").state.config.method["dpo_sft_weight"]
        for number in (2, 3)
    ]
    assert weights == [0, 1]


def test_the_same_accumulation_flag_keeps_an_old_runs_step():
    run = json.loads((FIXTURES / "format-3/text/run.json").read_text())
    run["flags"]["accumulation_steps"] = 2
    record = settings_in_old_run_json(run)
    assert (record["accumulation_steps"], record["rows_per_step"], record["tokens_per_step"]) == (2, 4, None)


def test_rewards_that_paid_for_cut_replies_are_not_compared_with_todays():
    state = json.loads((FIXTURES / "format-3/grpo/checkpoints/step-3/state.json").read_text())["state"]
    own = RunConfig.model_validate(migrate(state)["config"])
    state["identity"]["method"]["reward"].append("no-repetition")
    assert own.has_edited_code(RunConfig.model_validate(migrate(state)["config"]))


def test_without_its_run_json_a_run_needs_only_its_files_named(copy_of):
    name = copy_of("format-3/table")
    shutil.move(f"{name}/run.json", "lost.json")
    config = resolved(
        "table.csv", name, model=None, seed=None, max_seq_len=None, prompt_template="{ask}", reply_template="{say}"
    ).config
    assert (config.method["lora_rank"], config.max_seq_len, config.recipe.length) == (2, 64, 6)


def test_a_deepspeed_file_that_is_gone_is_no_obstacle(copy_of):
    name = copy_of("format-3/text")
    shutil.move("own.json", "lost.json")
    config = resolved([], name, model=None, seed=None).config
    assert (config.zero_stage, config.recipe.gradient_clipping, config.rows_per_step) == (1, 0.5, 4)


def test_an_upgrade_is_no_excuse_for_other_data(copy_of, tmp_path):
    with pytest.raises(InputError, match="is not what the run began with"):
        resolved(
            write_jsonl(tmp_path / "other.jsonl", sentences(60, seed=9)),
            copy_of("format-3/text"),
            model=None,
            seed=None,
        )


@pytest.mark.parametrize(("run", "beta1", "factor"), [("format-1/two-ranks/run", 0.9, 1), ("format-3/text", 0.7, 4)])
def test_a_repeat_takes_the_recorded_betas_and_factors(run, beta1, factor):
    recipe = merge(Invocation.of(TrainSettings(settings=FIXTURES / run, out="again")).given).recipe
    assert (recipe["beta1"], recipe["embedding_rate_factor"]) == (beta1, factor)


def test_a_finished_run_its_store_and_its_outputs_open(copy_of, cli):
    copy_of("format-3/start")
    assert cli("eval", "start", "--data", "store", "--json")["examples"] == 50
    assert cli("report", "start", "table", "--json")["runs"]["start"]["step"] == 20
    summary = cli(
        "generate", "start", "--data", "prompts.jsonl", "--max-new-tokens", 2, "--out", "replies.jsonl", "--json"
    )
    assert summary["lines"] == 40
    assert cli("clean", "text.jsonl", "--out", "cleaned", "--json")["documents"] == 60
    assert cli("eval", "table", "--data", "table.csv", "--json")["examples"] == 60  # by the templates in its run.json


@pytest.mark.parametrize("name", ["fragments", "cosine", "thoughts", "labels"])
def test_a_stopped_run_of_format_4_goes_on_with_the_same_losses(name, copy_of):
    copy_of(f"format-4/{name}")
    same_command = read_run(Path(name))["flags"] | {"stop_after": None}
    assert run_training(TrainSettings(**same_command)).status == "finished"
    for key, expected in json.loads(Path("expected.json").read_text())[name].items():
        # Another CPU's rounding grows over a long run, so only the first losses are compared.
        some = slice(8 if key in ("loss", "grad_norm") else None)
        assert metrics(name, key)[some] == pytest.approx(expected[some], rel=1e-4, abs=1e-5), key
    assert run_training(TrainSettings(**same_command)).status == "finished"


def test_a_run_on_markdown_that_was_read_by_lines_finishes(copy_of, capsys):
    assert run_training(TrainSettings(out=copy_of("format-4/markdown"))).step == 6
    assert capsys.readouterr().err.count(NOTICE) == 1
