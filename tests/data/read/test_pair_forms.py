"""Preference pairs and prompts in the forms that public data sets have."""

import pytest
from helpers import write_jsonl

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.corpus import Corpus

ASKED = {"role": "user", "content": "Is 7 odd?"}
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes.", "No."))


def read(folder, records, **options):
    corpus = Corpus([str(write_jsonl(folder / "a.jsonl", records))], ReadSettings(), **options)
    return [document for _, document in corpus.documents("")], " ".join(corpus.tally.warnings())


def in_parts(message):
    parts = [{"type": "text", "value": message["content"]}]
    return {"role": message["role"], "content": parts, "loss_weight": float(message["role"] == "assistant")}


@pytest.mark.parametrize(
    "record",
    [
        {"chosen_messages": list(map(in_parts, [ASKED, YES])), "rejected_messages": list(map(in_parts, [ASKED, NO]))},
        {"input": {"messages": [ASKED]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"prompt": "Is 7 odd?", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]}
        | {"score_chosen": 8, "score_rejected": 3},
        {"chosen": "\n\nHuman: Is 7 odd?\n\nAssistant: Yes.", "rejected": "\n\nHuman: Is 7 odd?\n\nAssistant: No."},
        {"prompt": "<|im_start|>user\nIs 7 odd?<|im_end|>\n<|im_start|>assistant\n"}
        | {"chosen": "Yes.<|im_end|>\n", "rejected": "No.<|im_end|>\n"},
    ],
)
def test_every_form_gives_the_same_pair_and_no_warning(tmp_path, record):
    [pair], warnings = read(tmp_path, [record])
    assert (pair.chosen.messages, pair.rejected.messages, warnings) == ([ASKED, YES], [ASKED, NO], "")


def test_a_transcripts_replies_stay_whole_when_they_begin_alike(tmp_path):
    opening = "\n\nHuman: Name a fruit.\n\nAssistant: A pear.\n\nHuman: Is it blue?\n\nAssistant: I think "
    [pair], _ = read(tmp_path, [{"chosen": opening + "not.", "rejected": opening + "so."}])
    assert [turn["content"] for turn in pair.chosen.messages] == [
        "Name a fruit.",
        "A pear.",
        "Is it blue?",
        "I think not.",
    ]


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"chosen": [ASKED, YES], "rejected": [ASKED | {"content": "Is 8?"}, NO]}, "answer different prompts"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b", "score_chosen": 1, "score_rejected": 2}, "the higher score"),
        ({"prompt": "[INST] Hi [/INST]", "chosen": "a", "rejected": "b"}, "markers already"),
    ],
)
def test_pairs_that_would_mislead_are_dropped(tmp_path, record, warning):
    pairs, notes = read(tmp_path, [record, {"prompt": "Hi", "chosen": "a", "rejected": "b"}])
    assert len(pairs) == 1 and warning in notes
