import pytest
from helpers import metrics, on_ranks, saved_steps, train, write_jsonl
from stages import stage_flags

from minimind_ds.errors import InputError, RunError
from minimind_ds.report.page import write_report
from minimind_ds.rewards.built_in import named
from minimind_ds.run_files import read_lines


@pytest.mark.parametrize(
    ("name", "reply", "reward"),
    [
        ("think", "<think>a</think>b", 1),
        ("think", "a</think>b", 1),
        ("think", "<think>a</think>b</think>c", 0),
        ("think", "<think> </think>b", 0),
        ("think", "b", 0),
        pytest.param("think", " " * 1_000_000 + "b", 0, id="spaces"),
        ("no-repetition", "a b c d", 1),
        ("no-repetition", "好好好好好好", 0.25),
        ("no-repetition", "", 0),
        ("length:4-8", "abcde", 1),
        ("length:4-8", "ab", 0.5),
        ("length:4-8", "a" * 16, 0.5),
    ],
)
def test_the_other_rewards(name, reply, reward):
    assert named(name)(completions=[[{"role": "assistant", "content": reply}]]) == [reward]


def failing_reward(folder, failure, good_calls):
    (folder / "mine.py").write_text(
        "import os, time; calls = []\n"
        "def score(completion_ids, **others):\n"
        "    calls.append(1)\n"
        f"    if len(calls) > {good_calls}:\n"
        f"        {failure}\n"
        "    return [sum(ids) % 3 for ids in completion_ids]\n"
    )
    return f"{folder / 'mine.py'}:score"


@pytest.mark.parametrize(
    ("failure", "good_calls", "message"),
    [
        ("1 / 0", 11, r"raised ZeroDivisionError.*mine.py, line 5, for the prompt at .*prompts.jsonl, line \d+"),
        ("return [1]", 11, "returned .1., not a list of 3 numbers"),
        ("return [1, float('nan'), 1]", 11, "returned nan, not a finite number"),
        ("return ['1', '2', '3']", 12, "returned '1', not a finite number"),  # after step 2's evaluation
    ],
)
def test_a_failing_function_stops_the_run_with_a_checkpoint(stage_files, tmp_path, failure, good_calls, message):
    options = stage_flags("grpo", stage_files) | {"steps": 3, "eval_every": 2}
    with pytest.raises(RunError, match=message):
        train(out=tmp_path / "run", **options | {"reward": failing_reward(tmp_path, failure, good_calls)})
    assert saved_steps(tmp_path / "run") == [2]
    for out in ("run", "straight"):
        train(out=tmp_path / out, **options | {"reward": failing_reward(tmp_path, failure, 1000)})
    assert metrics(tmp_path / "run", "grad_norm") == metrics(tmp_path / "straight", "grad_norm")
    assert metrics(tmp_path / "run")[1]["valid_reward"] == metrics(tmp_path / "straight")[1]["valid_reward"]


def test_a_signal_in_the_last_evaluation_pauses_and_is_no_blow_up(stage_files, tmp_path):
    reward = failing_reward(tmp_path, "len(calls) == 12 and (os.kill(os.getppid(), 15), time.sleep(600))", 11)
    options = stage_flags("grpo", stage_files) | {"reward": reward}
    assert train(out=tmp_path / "run", **options).status == "paused"
    assert saved_steps(tmp_path / "run") == [2]
    failing_reward(tmp_path, "pass", 0)
    assert train(out=tmp_path / "run", **options).status == "finished"


def test_the_base_of_a_failed_start_is_not_the_next_runs(stage_files, corpus, tmp_path):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        train(
            out=tmp_path / "run", **stage_flags("grpo", stage_files) | {"reward": failing_reward(tmp_path, "1 / 0", 0)}
        )
    for stop in (1, None):
        train(corpus, tmp_path / "run", steps=2, stop_after=stop)
    assert not (tmp_path / "run/base").exists()


def fail_on_one_rank(files, out, reward):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        train(out=out, **stage_flags("grpo", files) | {"reward": reward})


def test_a_failure_on_one_rank_stops_all(stage_files, tmp_path):
    # Rank 0 has the validation prompt and three of a step's five, and rank 1 has two.
    on_ranks(2, fail_on_one_rank, stage_files, tmp_path / "run", failing_reward(tmp_path, "1 / 0", 4))
    assert saved_steps(tmp_path / "run") == [1]


def test_equal_rewards_warn_once_and_fail_the_run(stage_files, tmp_path):
    options = {"reward": "think", "kl_weight": None, "steps": 20, "tokens_per_step": 96, "max_new_tokens": 2}
    with pytest.raises(RunError, match="no step of the run taught the model anything"):
        train(out=tmp_path, **stage_flags("grpo", stage_files) | options, log_samples=True)
    assert not (tmp_path / "model").exists()
    assert sum("no group's rewards differ" in event["message"] for event in read_lines(tmp_path / "events.jsonl")) == 1
    assert set(metrics(tmp_path, "grad_norm")) == {0}
    assert not (tmp_path / "base").exists()
    [run] = write_report([tmp_path], tmp_path / "report.html")
    assert [name for name, _ in run.troubles if "data" not in name] == [
        "Failed",
        "Reward not rising",
        "Little left to learn from",
    ]
    assert run.samples()
    assert "Validation reward" in (tmp_path / "report.html").read_text()


def test_the_reward_rises(stage_files, tmp_path):
    options = {"reward": "length:1-3", "kl_weight": None, "steps": 15, "group_size": 6, "lr": 1e-3}
    train(out=tmp_path, **stage_flags("grpo", stage_files) | options)
    rewards = metrics(tmp_path, "reward")
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.2


def test_long_prompts_and_missing_answers_are_counted(stage_files, tmp_path, capsys):
    records = [{"question": "the model", "answer": 1}, {"question": "the model " * 99, "answer": 2}, {"question": "a"}]
    options = stage_flags("grpo", stage_files) | {
        "data": write_jsonl(tmp_path / "q.jsonl", records),
        "reward": "answer",
    }
    with pytest.raises(InputError, match="line 3: --reward answer needs the right answer"):
        train(out=tmp_path / "run", **options)
    train(out=tmp_path / "run", **options, skip_bad=True, stop_after=1)  # its model need not earn a reward
    assert "1 of 2 prompts are dropped: they are over the 89 tokens" in capsys.readouterr().err


def test_weights_and_each_rewards_own_curve(stage_files, tmp_path):
    options = stage_flags("grpo", stage_files)
    train(out=tmp_path, **options | {"reward": [options["reward"], "length:3-9"], "reward_weights": [0.5, -2]})
    for step in metrics(tmp_path):
        assert step["reward"] == pytest.approx(0.5 * step["reward/odd"] - 2 * step["reward/length:3-9"])
    write_report([tmp_path], tmp_path / "report.html")
    assert "<figcaption>reward of odd" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="--reward has 1 entries and --reward-weights 2"):
        train(out=tmp_path / "other", **options, reward_weights=[1, 1])
