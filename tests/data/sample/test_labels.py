"""Which data is a table of labels, and the noise that its prompts get."""

import csv
from collections import Counter

import numpy as np
import pytest
from helpers import SEED, resolved, sentences, write_jsonl

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.errors import InputError

TEXTS = sentences(1200, longest=12)
CITIES = ["Oslo", "Lima", "Bern"]
ROWS = {
    "names": (
        lambda n: (TEXTS[n], ["card_lost", "pay by card", "card_lost", "退款"][n % 4]),
        ["card_lost", "pay by card", "退款"],
    ),
    "numbered classes": (lambda n: (TEXTS[n].replace("1", "one"), n % 2), ["0", "1"]),
    "a verdict on numbers": (lambda n: (f"Is {n} odd?", ["no", "yes"][n % 2]), ["no", "yes"]),
    "codes beside order numbers": (lambda n: (f"Order {n}: {TEXTS[n]}", f"P{n % 2}"), ["P0", "P1"]),
    "ratings beside numbers": (lambda n: (f"Order {n}: {TEXTS[n]}", n % 2), ["0", "1"]),
    "one odd cell": (
        lambda n: (TEXTS[n], "ab"[n % 2] if n else "Not sure, ask them."),
        ["b", "a", "Not sure, ask them."],
    ),
    "several cases": (lambda n: (TEXTS[n], ["Late", "late", "late ", "LATE", "lost", "late"][n % 6]), ["late", "lost"]),
    "cases that matter": (lambda n: (TEXTS[n], ["mW", "MW", "a", "A"][n % 4]), ["mW", "MW", "a", "A"]),
    "free text": (lambda n: ("Go on.", TEXTS[n]), None),
    "short free text": (lambda n: (TEXTS[n], f"title {'abcdefghij'[n % 10]}{'abcdefghij'[n // 10]}"), None),
    "stock sentences": (lambda n: (TEXTS[n], ["I am Juniper.", "我是一个小助手。"][n % 2]), None),
    "sums": (lambda n: (f"{n % 10} + {n // 10}?", n % 10 + n // 10), None),
    "picked out of the prompt": (lambda n: (f"{TEXTS[n]} in {CITIES[n % 3]}", CITIES[n % 3]), None),
    "one reply": (lambda n: (TEXTS[n], "ok"), None),
}


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("message", "category"), *rows])
    return path


def of_table(data, **flags):
    flags = {"prompt_template": "{message}", "reply_template": "{category}", "max_seq_len": 128} | flags
    return resolved(data, data.with_name("run"), **flags)


def texts_of(spec, epoch):
    """Each row as training reads it."""
    step, texts = spec.sampler.step(Position(epoch), 10**6), {}
    segments = [(piece, step.readable.read(piece)[0]) for piece in each_piece(step.pieces)]
    assert sum(np.count_nonzero(one.targets != IGNORE) for _, one in segments) == spec.data.sources[0].train.targets
    for piece, segment in segments:
        assert len(segment.inputs) == len(segment.targets) == piece.length
        is_target = segment.targets != IGNORE
        assert np.array_equal(segment.targets[is_target][:-1], segment.inputs[1:][is_target[:-1]])
        texts[piece.example] = spec.start.tokenizer.decode(segment.inputs.tolist())
    return [texts[example] for example in sorted(texts)]


@pytest.mark.parametrize("name", ROWS)
def test_what_counts_as_labels(tmp_path, name):
    row, labels = ROWS[name]
    spec = of_table(table(tmp_path / "a.csv", map(row, range(100))))
    assert (spec.data.labelled_rows and spec.data.labelled_rows.table.names) == labels
    assert spec.config.task == ("labels" if labels else "chat")
    if labels:
        assert {text.rpartition("assistant\n")[2] for text in texts_of(spec, 0)} == set(labels)


def test_the_flag_overrules_the_guess_either_way(tmp_path):
    rows = [(TEXTS[n], ["My name is Juniper", "The Acme team made me"][n % 2]) for n in range(8)]
    records = write_jsonl(tmp_path / "a.jsonl", [{"question": question, "answer": answer} for question, answer in rows])
    spec = resolved(records, tmp_path / "run", max_seq_len=128)
    assert spec.config.task == "chat" and "If they are labels, pass --task labels" in spec.data.notes[-1]
    assert resolved(records, tmp_path / "run", max_seq_len=128, task="labels").data.labelled_rows
    assert "--task chat overrules" in "".join(of_table(table(tmp_path / "a.csv", rows)).config.reasons)
    assert not of_table(tmp_path / "a.csv", task="chat").data.labelled_rows
    with pytest.raises(InputError, match="--task labels needs"):
        of_table(table(tmp_path / "b.csv", [(text, "ok") for text in TEXTS[:9]]), task="labels")


def test_by_default_noise_changes_no_word_and_so_no_label(tmp_path):
    rows = [(f"{text} is {'not ' * (n % 2)}working", "ab"[n % 2]) for n, text in enumerate(TEXTS[:60])]
    spec = of_table(table(tmp_path / "a.csv", rows))
    assert spec.sampler.window(0, 0).pieces[:, 2].sum() > spec.data.sources[0].train.lengths(np.arange(60)).sum()
    for epoch in range(3):
        assert all(question in text for text, (question, _) in zip(texts_of(spec, epoch), rows, strict=True))


def test_word_dropout_changes_only_the_text_and_goes_by_the_seed_and_the_epoch(tmp_path):
    rows = [(f"Sort this: {text} 42\nLabel?", "ab"[n % 2]) for n, text in enumerate(TEXTS[:60])]
    data = table(tmp_path / "a.csv", rows)

    def epoch(number, seed=0):
        return texts_of(of_table(data, seed=seed, word_dropout=0.2), number)

    first = epoch(0)
    assert first == epoch(0) and first != epoch(1) and first != epoch(0, seed=1)
    assert 10 < sum(question not in text for text, (question, _) in zip(first, rows, strict=True)) < 60
    for text, (_, label) in zip(first, rows, strict=True):
        assert "Sort this:" in text and "42\nLabel?" in text and text.endswith(f"assistant\n{label}")


def test_a_small_table_gets_many_passes_and_keeps_all_its_rows(tmp_path, cli):
    data = table(tmp_path / "a.csv", [(text, "ab"[n % 2]) for n, text in enumerate(TEXTS[:20])])
    spec = of_table(data, max_seq_len=None)
    assert (spec.data.valid, spec.data.sources[0].train.count) == (None, 20)
    assert spec.job.schedule.total_steps >= 100 and "20 rows with labels get" in spec.config.reasons[0]
    templates = ["--prompt-template", "{message}", "--reply-template", "{category}"]
    planned = cli("plan", "--data", data, *templates, "--model", "tiny", "--seed", SEED, "--json")
    assert planned["steps"] == spec.job.schedule.total_steps
    assert of_table(data, epochs=2).config.recipe.length == 2


def test_rows_are_short_only_if_every_prompt_fits(tmp_path):
    rows = [(f"row {n}", "xy"[n % 2]) for n in range(200)]
    for extra, length in (([], 256), ([("a row " * 300, "x")], 1024)):
        spec = of_table(table(tmp_path / "a.csv", rows + extra), max_seq_len=None)
        assert (spec.config.max_seq_len, spec.data.sources[0].train.dropped) == (length, 0)


def test_validation_rows_are_drawn_by_class_and_spare_a_tiny_one(tmp_path):
    labels = ["fraud" if n % 30 == 7 else "odd" if n % 200 == 0 else "fine" for n in range(1200)]
    [held_out] = of_table(table(tmp_path / "a.csv", enumerate(labels))).data.held_out_ids.values()
    assert Counter(labels[row] for row in held_out) == {"fine": 96, "fraud": 8} and held_out == sorted(set(held_out))
