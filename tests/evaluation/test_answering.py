"""`generate --data` and `eval --reward`, on a model of this machine."""

import json
import random
import signal

import pytest
from helpers import CLI, environment, sentences, started, started_ranks, train, wait_for, write_jsonl

from minimind_ds.cli.main import dispatch
from minimind_ds.errors import InputError
from minimind_ds.evaluation import answerer
from minimind_ds.evaluation.intervals import difference_interval, mean_interval

TOOLS = ["--tools", "calculator", "--reward", "answer", "--max-new-tokens", 70]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def chat(stage_files):
    return ["generate", stage_files / "chat", "--max-new-tokens", 12]


def test_a_reply_depends_on_its_seed_and_prompt_alone(chat, stage_files, tmp_path, cli, monkeypatch):
    prompts = lines_of(stage_files / "prompts.jsonl")
    cli(*chat, "--samples", 2, "--data", stage_files / "prompts.jsonl", "--out", tmp_path / "all.jsonl")
    lines = lines_of(tmp_path / "all.jsonl")
    assert [line["prompt_index"] for line in lines] == [index // 2 for index in range(48)]
    assert [(line["messages"][0]["content"], line["source"]) for line in lines[::2]] == [
        (prompt["prompt"], {"level": prompt["level"]}) for prompt in prompts
    ]
    monkeypatch.setattr(answerer, "EPISODES_AT_ONCE", 6)
    some = write_jsonl(tmp_path / "some.jsonl", prompts[:4:-1])
    for seed in (0, 1):
        cli(*chat, "--samples", 2, "--data", some, "--out", tmp_path / f"{seed}.jsonl", "--seed", seed)
    same, other = ([line["messages"] for line in lines_of(tmp_path / f"{seed}.jsonl")[::2]] for seed in (0, 1))
    assert [line["messages"] for line in lines[::2]][:4:-1] == same != other


@pytest.mark.parametrize("keep", ["all", "best", "pairs"])
def test_train_reads_what_is_kept_with_no_warning(tool_files, tmp_path, cli, keep):
    words = ["generate", tool_files / "run", "--data", tool_files / "prompts.jsonl", *TOOLS, "--samples", 4]
    cli(*words, "--temperature", 1.3, "--out", tmp_path / "all.jsonl")
    cli(
        *words,
        "--temperature",
        1.3,
        "--out",
        tmp_path / f"{keep}.jsonl",
        "--keep",
        keep,
        *["--min-reward", 1] * (keep != "all"),
    )
    everything, kept = lines_of(tmp_path / "all.jsonl"), lines_of(tmp_path / f"{keep}.jsonl")
    rewards = [
        {one["reward"] for one in everything if one["prompt_index"] == index and "cut" not in one}
        for index in range(16)
    ]
    if keep == "best":
        assert [line["prompt_index"] for line in kept] == [index for index in range(16) if 1 in rewards[index]]
        assert {(line["reward"], line["messages"][-2]["role"]) for line in kept} == {(1, "tool")}
    if keep == "pairs":
        assert [line["prompt_index"] for line in kept] == [index for index in range(16) if rewards[index] == {0, 1}]
    facts = cli("prepare", tmp_path / f"{keep}.jsonl", "--tokenizer", tool_files / "run", "--json")
    assert sum(facts["records"].values()) == len([line for line in kept if "cut" not in line])
    # Samples of one prompt may well be the same, and `all` keeps them.
    assert [note for note in facts["notes"] if keep != "all" or "exact copies" not in note] == []


def test_a_reply_that_was_cut_off_earns_nothing_and_is_never_taught(tool_files, tmp_path, cli):
    """The model's call alone is longer than five tokens."""
    (tmp_path / "mine.py").write_text("def told(is_cut, **others):\n    return [7 * cut for cut in is_cut]\n")
    words = ["generate", tool_files / "run", "--data", tool_files / "prompts.jsonl", "--temperature", 0]
    words += ["--max-new-tokens", 5, "--reward", "no-repetition", "length:0-999", f"{tmp_path}/mine.py:told"]
    cli(*words, "--out", tmp_path / "all.jsonl")
    assert {(line["cut"], line["reward"]) for line in lines_of(tmp_path / "all.jsonl")} == {(True, 7)}
    with pytest.raises(InputError, match="corpus is empty"):
        cli("prepare", tmp_path / "all.jsonl", "--tokenizer", tool_files / "run")
    for number, choice in enumerate((["--keep", "best"], ["--min-reward", 1])):
        cli(*words, *choice, "--out", tmp_path / f"{number}.jsonl", status=1)
        assert lines_of(tmp_path / f"{number}.jsonl") == []


def test_after_a_kill_and_on_two_ranks_the_file_is_the_same(chat, tmp_path, cli):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def score(completions, level, **others):\n"
        "    time.sleep({20: 1.1, 30: 600}.get(level[0], 0) if 'SLOW' in os.environ else 0)\n"
        "    return [len(text) for text in completions]\n"
    )
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": text, "level": n} for n, text in enumerate(sentences(60, longest=5))]
    )
    words = [*chat, "--data", data, "--reward", f"{tmp_path}/slow.py:score", "--samples", 2, "--out"]
    cli(*words, tmp_path / "whole.jsonl")
    killed = tmp_path / "killed.jsonl"
    with started([*CLI, *words, killed], environment(SLOW=1)) as process:
        wait_for(lambda: killed.exists() and killed.read_text().count("\n") == 60)
        with pytest.raises(InputError, match="another process is writing"):
            cli(*words, killed)
        process.send_signal(signal.SIGKILL)
        process.wait()
    before = killed.read_bytes()
    killed.write_bytes(before + b'{"messages": [{"role": "user", "content": "mine"}]}\n')
    with pytest.raises(InputError, match="line 61: `generate` did not write this"):
        cli(*words, killed)
    killed.write_bytes(before)
    with killed.open("a") as file:
        file.write('{"messages": [{"ro')
    for _ in range(2):
        assert cli(*words, killed, "--json")["lines"] == 120
        assert killed.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    with started_ranks(2, [*CLI, *words, tmp_path / "ranks.jsonl"]) as ranks:
        assert [rank.wait(120) for rank in ranks] == [0, 0], ranks[0].output()
    assert (tmp_path / "ranks.jsonl").read_bytes() == killed.read_bytes()


def test_nothing_is_overwritten_or_mixed(chat, stage_files, tmp_path, cli):
    out, data = tmp_path / "out.jsonl", stage_files / "prompts.jsonl"
    cli(*chat, "--data", data, "--out", out)
    before = out.read_bytes()
    for words, message in (
        ([*chat, "--data", data, "--temperature", 0.5, "--seed", 3], "another --temperature, --seed"),
        ([*chat, "--data", stage_files / "chats.jsonl"], "another --data"),
        (["generate", stage_files / "pretrained", *chat[2:], "--data", data], "another model"),
        ([*chat, "--data", out], "among the files of --data"),
    ):
        with pytest.raises(InputError, match=message):
            cli(*words, "--out", out)
    assert out.read_bytes() == before
    copied = before.splitlines()[0].replace(b'"prompt_index": 0', b'"prompt_index": 99')
    for own in (b'{"messages": []}\n', b'{"messages": []}', b"a note\n", b'{"messages": [', copied + b"\n"):
        out.write_bytes(before + own)
        with pytest.raises(InputError, match="line 25: `generate` did not write this"):
            cli(*chat, "--data", data, "--out", out)
        assert out.read_bytes() == before + own
    out.write_bytes(before[: len(before) // 2])
    with pytest.raises(InputError, match="was changed since"):
        cli(*chat, "--data", data, "--out", out)
    with pytest.raises(InputError, match="has no note of writing it"):
        cli(*chat, "--data", data, "--out", write_jsonl(tmp_path / "mine.jsonl", ["a"]))


def test_a_prompt_that_the_model_has_no_room_for_is_named(chat, tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "a row " * 20_000}, {"prompt": "the"}])
    assert dispatch(list(map(str, [*chat, "--data", data, "--out", tmp_path / "out.jsonl"]))) == 1
    assert "no reply to prompt 1 (" in capsys.readouterr().err
    assert [line["prompt_index"] for line in lines_of(tmp_path / "out.jsonl")] == [0, 2]


def test_a_prompt_without_a_reply_scores_0_and_fails_the_evaluation(stage_files, tmp_path, cli, brief_replies):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, *[{"prompt": "a row " * 20_000}] * 3])
    figures = cli("eval", stage_files / "chat", "--data", data, "--reward", "length:0-999", "--json", status=1)
    assert (figures["prompts"], figures["failed_prompts"], figures["reward"]) == (4, 3, 0.25)


def test_a_model_remembers_its_templates_and_whether_it_chats(stage_files, tmp_path, cli):
    table = write_jsonl(tmp_path / "table.jsonl", [{"ask": text, "ward": "row"} for text in sentences(9, longest=4)])
    templates = {"prompt_template": "Q: {ask}", "reply_template": "{ward}"}
    train(table, tmp_path / "run", init_from=stage_files / "chat", model=None, steps=1, max_seq_len=64, **templates)
    cli("export", tmp_path / "run", "--out", tmp_path / "exported")
    for model in (tmp_path / "run", tmp_path / "exported"):
        assert cli("eval", model, "--data", table, "--json")["examples"] == 9
    judged = cli("eval", model, "--data", table, "--reward", "answer", "--max-new-tokens", 1, "--json")
    assert judged["wrong_replies"][0]["expected"] == ["row"]
    assert cli("eval", model, "--data", stage_files / "chats.jsonl", "--json")["examples"] == 24  # with other fields
    new = write_jsonl(tmp_path / "new.jsonl", [{"ask": "the"}])
    cli("generate", model, "--data", new, "--max-new-tokens", 1, "--out", tmp_path / "out.jsonl")
    assert lines_of(tmp_path / "out.jsonl")[0]["messages"][0]["content"] == "Q: the"

    words = ["--prompt", "zq", "--temperature", 0, "--max-new-tokens", 5]
    assert cli("generate", model, *words) == cli("generate", model, *words, "--chat")
    assert cli("generate", model, *words, "--no-chat").startswith("zq")
    assert cli("generate", stage_files / "pretrained", *words).startswith("zq")


def test_a_cpu_computes_in_fp32_unless_it_is_told_otherwise(trained_run, corpus, cli):
    default, exact, rounded = (
        cli("eval", trained_run, "--data", corpus, *flags, "--json")["loss"]
        for flags in ([], ["--precision", "fp32"], ["--precision", "bf16"])
    )
    assert default == exact != rounded == pytest.approx(exact, rel=0.05)


def test_evals_figures_are_those_of_generates_replies(tool_files, tmp_path, cli):
    shared = [tool_files / "run", "--data", tool_files / "prompts.jsonl", *TOOLS]
    cli("generate", *shared, "--temperature", 0, "--out", tmp_path / "a.jsonl")
    rewards = [line["reward"] for line in lines_of(tmp_path / "a.jsonl")]
    figures = cli("eval", *shared, "--against", tool_files / "run", "--json")
    assert (
        (figures["prompts"], figures["reward"], figures["pass_at_k"])
        == (16, sum(rewards) / 16, sum(rewards) / 16)
        == (16, 0.75, 0.75)
    )
    assert 0 < figures["reward_interval"][0] < figures["reward"] < figures["reward_interval"][1] < 1
    assert (figures["difference"], figures["difference_interval"]) == (0, [0, 0])
    assert figures["wrong_replies"][0]["prompt_index"] == rewards.index(0)
    sampled = cli("eval", *shared, "--samples", 6, "--json")
    assert sampled["pass_at_k"] > sampled["reward"]
    screen = cli("eval", *shared)
    assert "[call] calculate_math" in screen and "95% interval" in screen


def test_chat_runs_tools(tool_files, cli, tmp_path):
    (tmp_path / "mine.py").write_text('def calculate_math(expression: str):\n "Add"\n return "\\x1b[2J"')
    words = ["--chat", "--prompt", "Add 1 and 2.", "--temperature", 0, "--tools", tmp_path / "mine.py"]
    assert "\x1b" not in cli("generate", tool_files / "run", *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate m --data a", "--data and --out go together"),
        ("generate m --samples 2", "--samples has no effect without --data"),
        ("generate m --data a --out b.jsonl --keep best", "by their --reward"),
        ("generate m --data a --out b.jsonl --keep pairs --reward think", "needs several replies"),
        ("generate m --max-turns 2", "no effect without --tools"),
        ("generate http://127.0.0.1:1/v1", "--api-model NAME go together"),
        ("eval m --tasks a --against n", "--against and --reward are for --data"),
        ("eval m --data a --no-thinking", "--thinking has no effect without --reward"),
    ],
)
def test_flags_without_an_effect_are_refused(cli, words, message):
    with pytest.raises(InputError, match=message):
        cli(*words.split())


@pytest.mark.parametrize("count", [12, 100])
@pytest.mark.parametrize("share", [0.05, 0.5])
def test_the_intervals_hold_the_truth_19_times_in_20(count, share):
    chance, covered = random.Random(0), [0, 0, 0]
    for _ in range(1000):
        first, second = ([float(chance.random() < share) for _ in range(count)] for _ in range(2))
        intervals = [
            mean_interval(first),
            mean_interval([chance.gauss(share, 1) for _ in range(count)]),
            [edge + share for edge in difference_interval([a - b for a, b in zip(first, second, strict=True)])],
        ]
        covered = [total + (low <= share <= high) for total, (low, high) in zip(covered, intervals, strict=True)]
    assert min(covered) >= 870 and 930 <= covered[1] <= 970 and covered[2] >= 930
