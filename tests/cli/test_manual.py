"""The README and the manual say what is true: their commands run, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, SHORT_TOOL, conversations, pairs, parsed, sentences, status, with_calculator, write_jsonl

from minimind_ds.cli.main import COMMANDS
from minimind_ds.config.settings import TrainSettings, flag_name

DOCUMENTS = [*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "CHANGELOG.md"]
GUIDES = "cleaning distillation dpo evaluating experts fine-tuning generating grpo how-to lora pretraining"
GUIDES += " quickstart.zh tools"
# What a guide asks for, and the small thing that takes its place. A model this small never earns --min-reward 1.
SMALLER = {
    r"--model (26m|demo)": "--model tiny",
    r"--model 198m-moe": "--model tiny-moe",
    r"--tokens \S+": "--tokens 500",
    r"--steps \d+": "--steps 2",
    r"--warmup-steps \d+": "--warmup-steps 1",
    r"--max-seq-len 256": "--max-seq-len 512",  # the tiny vocabulary spells a tool's schema out
    r"--min-reward 1": "--min-reward 0",
    r"--reward ": "--reward varied.py:varied ",  # else no reply would be better than another
    r"HuggingFaceTB/\S+": "runs/chat",
}
NEEDS_MORE_THAN_FILES = r"^serve|^doctor|http://|--tasks|^generate \S+$"  # a server, a benchmark, or someone to type


def documented_commands(path):
    text = "\n".join(re.findall(r"```sh\n(.*?)```", path.read_text(), re.DOTALL)).replace("\\\n", " ")
    text = re.sub(r"launch/(train\.py|slurm\.sbatch)", "minimind-ds train", text)
    return re.findall(rf"minimind[-_]ds ((?:{'|'.join(COMMANDS)})\b.*)", text)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_documented_commands_parse_and_links_lead_somewhere(path, trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("runs/first", "runs/mixed", "their-run"):  # some commands take their flags from a run
        (tmp_path / name).symlink_to(trained_run)
    (tmp_path / "mixture.toml").write_text("".join(re.findall(r"```toml\n(.*?)```", path.read_text(), re.DOTALL)))
    assert all(parsed(line.replace("$seed", "0").replace("$rate", "1")) for line in documented_commands(path))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def write_a_reward_that_varies():
    Path("varied.py").write_text("def varied(completions, **others):\n    return list(range(len(completions)))\n")


def write_a_table():
    rows = ["is late,delivery", "costs too much,billing"]
    for name in ["tickets.csv", "new-tickets.csv"]:
        Path(name).write_text("message,category\n" + "".join(f"order {n} {rows[n % 2]}\n" for n in range(12)))


def test_the_readmes_tour_runs(cli, corpus, chats, tmp_path, monkeypatch, brief_replies):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.jsonl").symlink_to(corpus)
    (tmp_path / "chats.jsonl").symlink_to(chats)
    write_jsonl(tmp_path / "pairs.jsonl", pairs(9))
    write_jsonl(tmp_path / "prompts.jsonl", [{"question": "1 + 1?", "answer": 2}])
    write_jsonl(tmp_path / "questions.jsonl", [{"question": "1 + 1?"}])
    write_a_reward_that_varies()
    stages = re.findall(r"\| `(--data .*)` \|", (ROOT / "README.md").read_text())
    outs = ("first", "chat", "lora", "dpo", "grpo", "student", "taught")
    tour = [f"train {flags} --out runs/{out}" for flags, out in zip(stages, outs, strict=True)]
    tour += [line for line in documented_commands(ROOT / "README.md") if not re.search("^check|^serve|://", line)]
    assert {"plan", "train", "generate", "export", "report"} <= {line.split()[0] for line in tour}
    for line in tour:
        small = "--model tiny --max-seq-len 64 --micro-batch-size 2 --steps 2 --no-compile" * line.startswith("train")
        small += " --max-new-tokens 4" * bool(re.search("--reward|questions.jsonl", line))
        line = line.replace("--reward ", SMALLER["--reward "])
        assert cli(*shlex.split(line, comments=True), *small.split())


def test_every_training_flag_is_documented():
    text = "".join(path.read_text() for path in DOCUMENTS).replace("--no-", "--").replace("_config", "-config")
    assert [name for name in TrainSettings.model_fields if flag_name(name) not in text] == []


def write_the_files_that_guides_name():
    questions = [{"question": f"{number} + 1?", "answer": number + 1} for number in range(4)]
    for seed, name in enumerate(["corpus", "medical", "textbooks", "valid"]):
        write_jsonl(Path(f"{name}.jsonl"), sentences(60, seed))
    write_a_reward_that_varies()
    Path("words").mkdir()
    Path("examples").symlink_to(ROOT / "examples")
    for name in ["prompts", "test", "gsm8k", "words/prompts", "words/test"]:
        write_jsonl(Path(f"{name}.jsonl"), questions)
    for name in ["chats.jsonl", "named.json"]:
        write_jsonl(Path(name), conversations(12))
    write_a_table()
    write_jsonl(Path("questions.jsonl"), [{"question": f"{number} + 1?"} for number in range(4)])
    calls = [{"messages": with_calculator(number, 1), "tools": [SHORT_TOOL]} for number in range(12)]
    write_jsonl(Path("words/with-tool.jsonl"), calls)
    for name in ["pairs.jsonl", "other-pairs.jsonl"]:
        write_jsonl(Path(name), pairs(9))


def made_small(line):
    for large, small in SMALLER.items():
        line = re.sub(large, small, line)
    words = shlex.split(line)
    if words[0] == "train" and {"--data", "--settings"} & set(words):
        words += ["--no-compile"]
        words += ["--no-divergence-guard"] * ("tickets.csv" in words)  # two steps teach no label
        words += ["--steps", "2"] * (not {"--steps", "--tokens"} & set(words))
        words += ["--model", "tiny"] * (not {"--model", "--init-from"} & set(words))
    if {"--reward", "questions.jsonl"} & set(words) and "--max-new-tokens" not in words:
        words += ["--max-new-tokens", "32"]
    return words


@pytest.mark.parametrize("guide", GUIDES.split())
def test_a_guides_commands_run_in_their_order(guide, cli, stage_files, tmp_path, monkeypatch, brief_replies):
    page = ROOT / f"docs/{guide}.md"
    lines = [line.partition(" #")[0].strip() for line in documented_commands(page)]
    lines = [line for line in lines if not re.search(NEEDS_MORE_THAN_FILES, line)]
    monkeypatch.chdir(tmp_path)
    write_the_files_that_guides_name()
    Path("mixture.toml").write_text("".join(re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)))
    earlier_runs = dict.fromkeys(["runs/first", "runs/104m", "their-run"], "pretrained")
    earlier_runs |= dict.fromkeys(["runs/chat", "runs/grpo", "runs/104m-chat"], "chat")
    outs = re.findall(r"--out (\S+)", " ".join(lines))
    for name in earlier_runs.keys() - outs:
        shutil.copytree(stage_files / earlier_runs[name], name)

    assert all(cli(*made_small(line)) for line in lines)
    assert [out for out in outs if not Path(out).exists()] == []
    assert all(status(out) == "finished" for out in outs if out.startswith("runs/"))
