import pytest
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.data.sample.stored import Pairs
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError

QUESTION, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in [("user", "the model"), ("assistant", "reads"), ("assistant", "x")]
)
FORMS = {
    "MiniMind": {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
    "TRL, strings": {"prompt": "the model", "chosen": "reads", "rejected": "x"},
    "TRL, messages": {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, a repeated prompt": {"prompt": "the model", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
    "TRL, no prompt": {"chosen": "the model reads", "rejected": "the model x"},
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "the model"}],
        "chosen": {"from": "gpt", "value": "reads"},
        "rejected": {"from": "gpt", "value": "x"},
    },
    "a conversation with its reply": {"messages": [QUESTION, GOOD], "chosen": "reads", "rejected": "x"},
    "Alpaca": {"instruction": "the model", "input": "", "output": "reads", "chosen": "reads", "rejected": "x"},
}


def store_of(folder, records, tokenizer):
    return Cache(CacheSettings()).store_for([str(write_jsonl(folder / "pairs.jsonl", records))], tokenizer)


def sides_of(examples):
    steps = Sampler(examples, seed=0).epoch_steps(4)
    return [examples.read(piece) for step in steps for piece in each_piece(step.pieces)]


def reply(segment, tokenizer):
    return tokenizer.decode(segment.targets[segment.targets != IGNORE].tolist()[:-1])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(form, tokenizer, tmp_path):
    [(chosen, rejected)] = sides_of(Pairs(store_of(tmp_path, [FORMS[form]], tokenizer), 128))
    assert (reply(chosen, tokenizer), reply(rejected, tokenizer)) == ("reads", "x")
    assert (chosen.weight, rejected.weight) == (1, -1)
    assert tokenizer.decode(chosen.inputs.tolist()).endswith("user\nthe model<|im_end|>\n<|im_start|>assistant\nreads")


def test_replies_that_both_sides_share_are_prompt(tokenizer, tmp_path):
    record = {"chosen": [QUESTION, BAD, QUESTION, GOOD], "rejected": [QUESTION, BAD, QUESTION, BAD]}
    [sides] = sides_of(Pairs(store_of(tmp_path, [record], tokenizer), 256))
    assert [reply(side, tokenizer) for side in sides] == ["reads", "x"]


@pytest.fixture(scope="module")
def uneven(tokenizer, tmp_path_factory):
    lengths = [(a, b, c) for a in (1, 9, 30) for b in (1, 9, 30) for c in (2, 10, 31)]
    records = [{"prompt": "the " * a, "chosen": "row " * b, "rejected": "of " * c} for a, b, c in lengths]
    return store_of(tmp_path_factory.mktemp("pairs"), records, tokenizer)


@given(st.integers(48, 260))
def test_no_cut_empties_a_reply_and_all_are_counted(uneven, length):
    examples, whole = Pairs(uneven, length), Pairs(uneven, 1024)
    found = sides_of(examples) if examples.targets else []
    targets = [[int((side.targets != IGNORE).sum()) for side in sides] for sides in found]
    assert all(min(counts) > 0 for counts in targets)
    assert all(sum(len(side.inputs) for side in sides) <= length for sides in found)
    assert len(found) + examples.dropped == 27
    assert sum(map(sum, targets)) == examples.targets == whole.targets - examples.lost_targets
    assert bool(examples.lost_targets) == any("cuts" in note for note in examples.warnings())


def test_prepare_shows_both_sides(tmp_path, cli, trained_run):
    data = write_jsonl(tmp_path / "pairs.jsonl", [FORMS["MiniMind"]])
    shown = cli("prepare", data, "--tokenizer", trained_run / "model", "--show", 1)
    assert shown.rindex("chosen") < shown.index("⟦reads") < shown.rindex("rejected") < shown.index("⟦x")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"chosen": [QUESTION, GOOD], "rejected": "x"}, "has no prompt"),
        ({"prompt": "?", "chosen": True, "rejected": False}, "not true or false"),
    ],
)
def test_malformed_pairs_are_refused(record, message, tokenizer, tmp_path):
    with pytest.raises(InputError, match=message):
        store_of(tmp_path, [record], tokenizer)


def test_hours_are_not_planned_for_pairs(cli, tmp_path):
    with pytest.raises(InputError, match="--hours plans pretraining"):
        cli("plan", "--card", 3090, "--hours", 1, "--data", write_jsonl(tmp_path / "pairs.jsonl", [FORMS["MiniMind"]]))
