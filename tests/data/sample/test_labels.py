"""Which data is a table of labels, and the noise that its prompts get."""

import random

import numpy as np
import pytest
from helpers import SEED, resolved, sentences, write_jsonl

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.sample.labels import find_labels
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.store.cache import Cache

TEXTS = sentences(1200, longest=12)
CITIES = ["Oslo", "Lima", "Bern"]
ROWS = {
    "names": (
        lambda n: (TEXTS[n], ["card_lost", "pay by card", "card_lost", "退款"][n % 4]),
        ["card_lost", "pay by card", "退款"],
    ),
    "numbered classes": (lambda n: (TEXTS[n].replace("1", "one"), n % 2), ["0", "1"]),
    "a verdict on numbers": (lambda n: (f"Is {n} odd?", ["no", "yes"][n % 2]), ["no", "yes"]),
    "free text": (lambda n: ("Go on.", TEXTS[n]), None),
    "short free text": (lambda n: (TEXTS[n], f"title {'abcdefghij'[n % 10]}{'abcdefghij'[n // 10]}"), None),
    "stock sentences": (lambda n: (TEXTS[n], ["I am Juniper.", "我是一个小助手。"][n % 2]), None),
    "sums": (lambda n: (f"{n % 10} + {n // 10}?", n % 10 + n // 10), None),
    "picked out of the prompt": (lambda n: (f"{TEXTS[n]} in {CITIES[n % 3]}", CITIES[n % 3]), None),
    "one reply": (lambda n: (TEXTS[n], "ok"), None),
}


def table(path, rows):
    return write_jsonl(path, [{"question": question, "answer": answer} for question, answer in rows])


@pytest.mark.parametrize("name", ROWS)
def test_what_counts_as_labels(tmp_path, tokenizer, name):
    row, labels = ROWS[name]
    found = find_labels(
        Cache(CacheSettings()).store_for([str(table(tmp_path / "a.jsonl", map(row, range(100))))], tokenizer)
    )
    assert (found and found.names) == labels


def test_noise_changes_only_the_text_and_goes_by_the_seed_and_the_epoch(tmp_path):
    rows = [(f"Sort this: {text} 42\nLabel?", "ab"[n % 2]) for n, text in enumerate(TEXTS[:60])]
    data = table(tmp_path / "a.jsonl", rows)

    def epoch(number, seed=0):
        spec = resolved(data, tmp_path / "run", max_seq_len=128, seed=seed)
        texts = {}
        for piece in each_piece(spec.sampler.window(number, 0).pieces):
            [segment] = spec.sampler.examples.read(piece)
            assert len(segment.inputs) == len(segment.targets) == piece.length
            is_target = segment.targets != IGNORE
            assert np.array_equal(segment.targets[is_target][:-1], segment.inputs[1:][is_target[:-1]])
            texts[piece.example] = spec.start.tokenizer.decode(segment.inputs.tolist())
        return [texts[example] for example in range(60)]

    first = epoch(0)
    assert first == epoch(0) and first != epoch(1) and first != epoch(0, seed=1)
    assert 10 < sum(question not in text for text, (question, _) in zip(first, rows, strict=True)) < 60
    for text, (_, label) in zip(first, rows, strict=True):
        assert "Sort this:" in text and "42\nLabel?" in text and text.endswith(f"assistant\n{label}")


def test_a_small_table_gets_many_passes_and_keeps_all_its_rows(tmp_path, cli):
    data = table(tmp_path / "a.jsonl", [(text, "ab"[n % 2]) for n, text in enumerate(TEXTS[:20])])
    spec = resolved(data, tmp_path / "run", max_seq_len=None)
    assert (spec.data.valid, spec.data.sources[0].train.count) == (None, 20)
    assert spec.job.schedule.total_steps >= 100 and "the replies are labels, so 20 rows get" in spec.config.reasons[0]
    assert (
        cli("plan", "--data", data, "--model", "tiny", "--seed", SEED, "--json")["steps"]
        == spec.job.schedule.total_steps
    )
    assert resolved(data, tmp_path / "run", epochs=2).config.recipe.length == 2


def test_rows_are_short_only_if_every_prompt_fits(tmp_path):
    rows = [(f"row {n}", "ab"[n % 2]) for n in range(200)]
    for extra, length in (([], 256), ([("a row " * 300, "a")], 1024)):
        spec = resolved(table(tmp_path / "a.jsonl", rows + extra), tmp_path / "run", max_seq_len=None)
        assert (spec.config.max_seq_len, spec.data.sources[0].train.dropped) == (length, 0)


def test_validation_takes_enough_rows_and_none_of_a_rare_class(tmp_path):
    chance = random.Random(0)
    labels = [
        "common" if chance.random() < 0.5 else f"rare {'abcdefghij'[n % 10]}{'abcdefghij'[n // 120]}"
        for n in range(1200)
    ]
    data = resolved(table(tmp_path / "a.jsonl", enumerate(labels)), tmp_path / "run", max_seq_len=128).data
    [held_out] = data.held_out_ids.values()
    assert 15 < len(held_out) <= 50 and min(labels.count(labels[row]) for row in held_out) >= 10
