import re
import subprocess
import sys
import zipfile

import pytest
from helpers import CLI, ROOT, environment, parsed, run

from minimind_ds.cli.main import COMMANDS, dispatch, main
from minimind_ds.cli.train import GROUPS
from minimind_ds.config.settings import TrainSettings
from minimind_ds.errors import InputError


def test_help_and_lint_import_neither_torch_nor_deepspeed():
    program = f"""
import contextlib, sys
from minimind_ds.cli.main import dispatch
for words in [["--help"], ["check", "--lint-only", "zero2.json"], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        dispatch(words)
assert not {{"torch", "deepspeed"}} & sys.modules.keys()
"""
    assert run([sys.executable, "-c", program]).stdout.count("usage: minimind-ds") == 1 + len(COMMANDS)


def test_launcher_flags_underscores_and_units():
    flags = parsed(
        "--local_rank=1 train --deepspeed --deepspeed_config a.json --data a b --out o --tokens 1.5B "
        "--time_limit 01:30:00 --memory-limit 6GB --no-compile --local_rank 1"
    )
    assert (flags.deepspeed_config, flags.data, flags.compile) == ("a.json", ["a", "b"], False)
    assert (flags.tokens, flags.time_limit, flags.memory_limit) == (1_500_000_000, 5400, 6e9)
    flags = parsed("train --deepspeed b.json --data a --out o --memory-limit 50%")
    assert (flags.deepspeed_config, flags.memory_limit) == ("b.json", 0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0 --lr -1", r"--steps 0: .*\n.*--lr -1"),
        ("--steps 5 --epochs 1", "--steps and --epochs set the same thing"),
        ("--time-limit soon", "90s, 45m"),
        ("--stpes 5", "--stpes; did you mean --steps"),
        ("--compile false", "A switch takes no value"),
        ("--learning_rate 1e-3", "did you mean --lr"),
    ],
)
def test_bad_flags_are_named_together(flags, message):
    with pytest.raises(InputError, match=message):
        dispatch(f"train --data a --out o {flags}".split())


def test_a_stray_prompt_and_a_mistyped_run_are_named():
    with pytest.raises(InputError, match=r"你好 belongs to no flag\. A prompt goes after --prompt"):
        parsed("generate runs/chat 你好")
    with pytest.raises(InputError, match="runs/frist holds no run to resume"):
        dispatch(["train", "--out", "runs/frist"])


def test_a_rank_number_after_a_bare_deepspeed_flag_is_taken():
    assert parsed("train --data a --out o --deepspeed --local_rank 0").deepspeed_config == "zero2_auto.json"


@pytest.mark.parametrize(("typed", "meant"), [("chat", "generate --chat"), ("trian", "train")])
def test_an_unknown_command_gets_a_suggestion(typed, meant):
    with pytest.raises(InputError, match=f"did you mean {meant}"):
        dispatch([typed])


def test_native_windows_gets_one_line(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL 2 or in Docker"):
        main(["doctor"])


def test_wrong_fields_are_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"title": "A", "body": "b"}\n')
    command = [sys.executable, "-X", "importtime", "-m", "minimind_ds", "train", "--data", "a.jsonl", "--out", "run"]
    output = run(command, check=False, cwd=tmp_path).stdout
    assert "--text-template '{title}" in output
    assert not re.search(r"\| +torch\n", output)


def test_escape_codes_in_the_data_stay_text(capsys, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a \\u001b[2J b", "\\u001b[1m": "x"}\n')
    assert dispatch(["prepare", str(tmp_path / "a.jsonl"), "--show", "1"]) == 0
    printed = "".join(capsys.readouterr())
    assert "a \\x1b[2J b" in printed
    assert "\x1b" not in printed


def test_a_terminal_that_lacks_a_character_gets_its_escape(corpus):
    command = [*CLI, "prepare", corpus, "--show", "1"]
    shown = subprocess.run(command, env=environment(PYTHONIOENCODING="gbk"), capture_output=True, check=True).stdout
    assert "\\u27e6targets" in shown.decode("gbk")


def test_bad_input_is_one_line_on_standard_error_and_status_2(tmp_path):
    done = subprocess.run(
        [*CLI, "prepare", tmp_path / "none", "--json"], env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"error: {tmp_path}/none: no such file or folder\n"


def test_the_demo_learns_and_prints_a_sample(cli, tmp_path):
    output = cli("demo", "--steps", 5, "--out", tmp_path)
    losses = [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", output)]
    assert losses[-1] < losses[0]
    assert "sample: Return the" in output


def test_the_wheel_holds_the_configs_and_templates(tmp_path):
    source = tmp_path / "source"
    names = ["setup.py", "pyproject.toml", "requirements.txt", "README.md", "minimind_ds", "ds_configs", "benchmarks"]
    source.mkdir()
    run(["cp", "-r", *names, source], cwd=ROOT)
    run([sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('..')"], cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert sorted(path.name for path in tmp_path.glob("site/**/*.jinja")) == ["chatml.jinja", "report.html.jinja"]
    assert not (tmp_path / "site/benchmarks").exists()
    program = "from minimind_ds.zero.deepspeed_file import find; print(find('zero3.json'))"
    assert (
        "site/minimind_ds/ds_configs/zero3.json" in run([sys.executable, "-c", program], cwd=tmp_path / "site").stdout
    )


def test_the_help_of_train_has_examples_and_groups(capsys):
    with pytest.raises(SystemExit):
        dispatch(["train", "--help"])
    short = capsys.readouterr().out
    assert "--init-from" in short and "--help-all" in short and "--lr-scaling" not in short
    with pytest.raises(SystemExit):
        dispatch(["train", "--help-all"])
    text = capsys.readouterr().out
    assert re.findall(r"([a-z]+) options", re.sub(r"\x1b\[[\d;]*m", "", text)) == [
        "common",
        "data",
        "model",
        "method",
        "batch",
        "recipe",
        "operation",
    ]
    assert all(parsed(line) for line in re.findall(r"\n +minimind-ds (train .*)", text))
    assert text.count("  minimind-ds train --data") == 3
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(TrainSettings.model_fields)


def test_the_reports_first_table_has_only_the_figures_of_the_run(cli, trained_run, tmp_path):
    cli("report", trained_run, "--out", tmp_path / "report.html")
    heading, row = re.findall(r"<tr>.*</tr>", (tmp_path / "report.html").read_text())[:2]
    assert "<th>validation loss</th>" in heading and "reward" not in heading
    assert row.count("<td>") == heading.count("<th>") and "<td>-</td>" not in row
