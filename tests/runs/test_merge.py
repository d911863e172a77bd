import json
import shutil

import pytest
from helpers import ds_json, flags, metrics, resolved, same_weights, sentences, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds import TrainSettings
from minimind_ds.cli.parsing import parse
from minimind_ds.config.settings import RunSettings
from minimind_ds.errors import InputError
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runs.merge import Invocation, merge, of_call, records_of

FILES = {
    "a.toml": '# mine\ndata = ["语料.jsonl"]\nout = "run"\ntokens = "20M"\nlr = 1e-3\ncompile = false\n',
    "a.yaml": "data: 语料.jsonl\nout: run\ntokens: 20M  # mine\nlr: 1e-3\ncompile: no\nseed:\n",
    "a.JSON": '{"--data": "语料.jsonl", "out": "run", "tokens": 20000000, "lr": 0.001, "compile": false,}',
}


def merged(flags):
    call = Invocation.of(flags)
    return merge(call.given, records_of(call.out, None, call.given))


def typed(*words):
    return parse(TrainSettings, "train", list(map(str, words)))


def parsed(*words):
    return merged(typed(*words)).settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_as_people_save_it(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    wanted = RunSettings(data="语料.jsonl", tokens="20M", lr=1e-3, compile=False)
    assert parsed("--settings", tmp_path / name) == merged(TrainSettings(settings=tmp_path / name)).settings == wanted


def test_flags_beat_the_file_also_when_they_repeat_a_default_or_are_its_rivals(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text(FILES["a.yaml"] + "batching: padded\ntokens-per-step: 4k\ndata_weights: [1]\n")
    words = ["--compile", "--batching=packed", "--steps", 5, "--accumulation_steps", 2, "--data", "a", "b"]
    settings = parsed("--settings", file, *words)
    assert (settings.compile, settings.batching, settings.lr, settings.data_weights) == (True, "packed", 1e-3, [])
    assert (settings.steps, settings.tokens, settings.accumulation_steps, settings.tokens_per_step) == (
        5,
        None,
        2,
        None,
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "epoch = 3", "no setting epoch; did you mean epochs"),
        ("a.toml", "lr = ", "not valid TOML"),
        ("a.yaml", "lr: 1\nlr: 2", "lr is given twice"),
        ("a.json", '{"max-seq-len": 8, "max_seq_len": 9}', "max_seq_len is given twice"),
        ("a.yaml", "lr: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.yaml", "data: {a: 1}", "one value, or a list"),
        ("a.yaml", "- lr", "names of flags"),
        ("a.yaml", "", "names of flags"),
        ("a.yaml", "data: x\nout: y\nlr: -1", "--lr -1"),
        ("a.yaml", "data: x\nout: y\nlr: yes", "not true or false"),
        ("a.yaml", "data: x\nout: y\ncompile: !!bool maybe", "--compile maybe"),
        ("a.yaml", "data: x\nout: y\ntime-limit: 1:30", "cannot read '1:30'"),
        ("a.yaml", "data: [x, y]\nout: y\ndata-weights: most, some", "--data-weights most, some: write numbers"),
        ("a.ini", "lr = 1", "end in one of"),
        pytest.param("a.yaml", "#" * 1_000_001, "too large", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        parsed("--settings", tmp_path / name)


def test_out_alone_resumes_from_any_directory_and_a_run_folder_repeats_its_run(corpus, tmp_path, monkeypatch, cli):
    options = {"epochs": 0.3, "seed": 4, "eval_every": 3, "batching": "bucketed", "tokens_per_step": 512}
    train(corpus, tmp_path / "whole", **options)
    monkeypatch.chdir(corpus.parent)
    cli("train", *flags(corpus.name, tmp_path / "parts", **options, stop_after=2))
    monkeypatch.chdir(tmp_path)
    cli("train", "--out", "parts", "--stop-after", 3)
    assert "changed since" not in cli("train", "--out", "parts")
    cli("train", "--settings", "parts", "--out", "again")
    assert same_weights("parts", "whole") and same_weights("again", "whole")
    assert metrics("again")[2]["valid_loss"] == metrics("whole")[2]["valid_loss"]
    assert parsed("--out", "parts").micro_batch_size is None  # the next machine chooses its own
    assert cli("plan", "--settings", "parts", "--json")["tokens_per_step"] == 512


def test_out_alone_needs_a_run(tmp_path):
    with pytest.raises(InputError, match="--data is required"):
        parsed("--out", tmp_path)


def test_a_mixture_keeps_its_weights_when_its_files_move(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("data: [a, b]\ndata-weights: [9, 1]\nout: run\n")
    assert parsed("--settings", file, "--data", "c", "d").data_weights == [9, 1]
    assert parsed("--settings", file, "--data", "c").data_weights == []
    with pytest.raises(InputError, match="3 entries and --data-weights 2"):
        parsed("--settings", file, "--data", "c", "d", "e")


def test_a_run_remembers_its_first_model_from_any_directory(corpus, trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(corpus, "tiny", steps=3, stop_after=1, init_from=trained_run)
    train(corpus, "tiny", model=None, stop_after=2)
    monkeypatch.chdir("tiny")
    again = parsed("--settings", ".", "--out", "again")
    assert (again.model, again.init_from) == ("tiny", str(trained_run))


def test_a_value_in_yaml_means_what_it_means_as_a_flag(tmp_path):
    (tmp_path / "a.yaml").write_text("data: x\nout: y\nseed: 0123\nsteps: 010\nreport-to: none\ntime-limit: 1:30:00")
    settings = parsed("--settings", tmp_path / "a.yaml")
    assert (settings.seed, settings.steps, settings.report_to) == (123, 10, ["none"])
    assert Invocation.of(typed("--settings", tmp_path / "a.yaml")).time_limit == 5400


SOURCES = ["record", "json", "file", "flag"]  # the weakest first


@given(stating=st.sets(st.sampled_from(SOURCES), min_size=1))
def test_the_strongest_source_that_states_a_value_decides_it(tmp_path_factory, stating):
    folder, rate = tmp_path_factory.mktemp("sources"), {name: (place + 1) / 8 for place, name in enumerate(SOURCES)}
    stated = {name: {"lr": rate[name]} if name in stating else {} for name in SOURCES}
    (folder / "a.json").write_text(json.dumps({"seed": 1, **stated["file"]}))
    file = ds_json(folder / "ds.json", optimizer={"params": stated["json"]})
    call = of_call(TrainSettings(settings=folder / "a.json", deepspeed_config=file, **stated["flag"]))
    assert merge(call, [{"seed": 2, **stated["record"]}]).recipe["lr"] == max(rate[name] for name in stating)


def test_any_part_of_the_command_resumes_the_same_run_even_if_files_are_gone(corpus, trained_run, tmp_path):
    table = write_jsonl(tmp_path / "table.jsonl", [{"body": text} for text in sentences(30, seed=4)])
    tokenizer = shutil.copytree(trained_run / "model", tmp_path / "tokenizer")
    file = ds_json(tmp_path / "ds.json", 1, optimizer={"type": "AdamW", "params": {"lr": 0.5, "betas": [0.8, 0.9]}})
    whole = {"text_template": "{body}", "valid": write_jsonl(tmp_path / "valid.jsonl", [{"body": "the the"}])}
    whole |= {"deepspeed_config": file, "tokenizer": tokenizer, "lr": 1e-3, "batching": "bucketed", "eval_every": 7}
    train(table, tmp_path / "run", steps=9, stop_after=1, seed=3, **whole)
    stored = read_checkpoint(tmp_path / "run/checkpoints/step-1").state.config
    shutil.rmtree(tokenizer)
    (tmp_path / "ds.json").unlink()
    for loses_run_json in (False, True):
        if loses_run_json:
            (tmp_path / "run/run.json").unlink()
        assert resolved([], tmp_path / "run", seed=None).config == stored
        assert resolved(table, tmp_path / "run", seed=3, steps=9).config == stored


def test_only_another_accumulation_changes_the_step_of_a_resume():
    record = {"data": ["a"], "accumulation_steps": 2, "rows_per_step": 16}
    for flags_given, rows in (
        ({"accumulation_steps": 2}, 16),
        ({"micro_batch_size": "auto"}, 16),
        ({"accumulation_steps": 8}, None),
    ):
        assert merge(flags_given, [record]).rows_per_step == rows


def test_a_switch_that_a_run_remembers_can_be_turned_off():
    assert typed("--out", "run", "--no-gradient-checkpointing").model_fields_set == {"out", "gradient_checkpointing"}


@pytest.mark.parametrize("words", [["0.7,0.3"], ["70%", "30%"], ["7:3"], ["1.4e308", "0.6e308"]])
def test_weights_as_people_write_them(words):
    assert parsed("--data", "a", "b", "--out", "run", "--data-weights", *words).data_shares == [0.7, 0.3]
