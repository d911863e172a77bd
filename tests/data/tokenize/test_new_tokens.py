"""--add-tokens."""

import random
import shutil

import pytest
import torch
from helpers import final_weights, resolved, same_weights, sentences, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.data.tokenize.new_tokens import spellings, with_new_tokens
from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.model.layers import EMBEDDING

VERSES = ["床前明月光", "疑是地上霜", "举头望明月", "低头思故乡", "白日依山尽", "黄河入海流", " привет мир"]
POEMS = ["，".join(random.Random(seed).choices(VERSES, k=4)) + "。\n" for seed in range(120)]


@pytest.fixture(scope="module", params=["tokenizer", "byte_level_tokenizer"])
def old_and_new(request):
    old = request.getfixturevalue(request.param)
    return old, with_new_tokens(old, POEMS, 110)


@pytest.fixture
def poems(tmp_path):
    return write_jsonl(tmp_path / "poems.jsonl", POEMS)


def test_the_data_gets_shorter_and_other_text_keeps_its_ids(old_and_new):
    old, new = old_and_new
    assert old.size < new.size <= old.size + 110 and old.vocabulary.items() < new.vocabulary.items()
    assert len(new.encode(POEMS[0])) < len(old.encode(POEMS[0])) / 2
    english = "".join(filter(str.isascii, " ".join(sentences(5)))) + "<think>12"
    assert new.encode(english) == old.encode(english)
    assert with_new_tokens(old, POEMS, 7).size == old.size + 7


@given(parts=st.lists(st.sampled_from([*VERSES, *"明月头 ，\n😀a"]) | st.text(max_size=3), max_size=12))
def test_new_tokens_stand_for_the_text_of_those_that_spelt_them(old_and_new, parts):
    (old, new), text = old_and_new, "".join(parts)
    spelt = dict(enumerate(spellings(old, new), old.size))
    assert new.decode(ids := new.encode(text)) == text
    assert old.decode([part for token in ids for part in spelt.get(token, [token])]) == text


def test_a_run_starts_each_from_its_spelling_and_resumes(trained_run, poems, tmp_path, capsys):
    options = {"init_from": trained_run, "model": None, "steps": 4, "divergence_guard": False}
    train(poems, tmp_path / "bytes", stop_after=1, **options)
    assert "--add-tokens 512" in capsys.readouterr().err
    options |= {"add_tokens": 60, "max_seq_len": 32}
    spec, before = resolved(poems, tmp_path / "run", **options), final_weights(trained_run)[EMBEDDING]
    rows, first = spec.first_weights()[EMBEDDING], spec.start.tokenizer.size - 60
    assert torch.equal(rows[:first], before[:first])
    assert torch.equal(rows[first], before[spec.start.spellings[0]].mean(0))
    for out, stop in (("whole", None), ("parts", 2), ("parts", None)):
        train(poems, tmp_path / out, stop_after=stop, **options)
    assert "--add-tokens" not in capsys.readouterr().err
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(InputError, match="--add-tokens was 60 and is now 61"):
        resolved(poems, tmp_path / "parts", **options | {"add_tokens": 61})


def test_under_lora_the_embedding_is_trained_and_peft_loads_it(trained_run, poems, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = {"init_from": trained_run, "model": None, "steps": 4, "add_tokens": 60, "lora_rank": 2}
    train(poems, tmp_path / "run", stop_after=1, **options | {"add_tokens": 9})
    shutil.rmtree(tmp_path / "run/checkpoints")  # as if that start had been killed, and had left its base
    for stop in (2, None):
        train(poems, tmp_path / "run", stop_after=stop, divergence_guard=False, **options)
    run, merged = tmp_path / "run", final_weights(tmp_path / "run")
    assert not torch.equal(merged[EMBEDDING], open_model(run / "base").weights()[EMBEDDING])
    torch.testing.assert_close(open_model(run / "adapter").weights(), merged)

    ids = AutoTokenizer.from_pretrained(run / "adapter")(POEMS[0], add_special_tokens=False).input_ids
    assert ids == resolved(poems, run, **options).start.tokenizer.encode(POEMS[0])
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(run / "base"), run / "adapter")
    whole = AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(*(model(torch.tensor([ids])).logits for model in (adapted, whole)), atol=1e-4, rtol=0)
