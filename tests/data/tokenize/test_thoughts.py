"""A model that is taught to think can be told not to."""

import pytest
from helpers import train, write_jsonl
from transformers import AutoTokenizer

from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError

QUESTION = [{"role": "user", "content": "a row"}]
DIRECT, OPEN = "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"
REPLIES = {
    "direct": {"content": "tokens"},
    "field": {"content": "tokens", "reasoning_content": "what comes next"},
    "tags": {"content": "<think>\nwhat comes next\n</think>\n\ntokens"},
    "bare closing tag": {"content": "what comes next\n</think>\ntokens"},
}


def chat_of(reply):
    return [*QUESTION, {"role": "assistant", **REPLIES[reply]}]


def data(folder, *replies):
    return write_jsonl(folder / "chats.jsonl", [{"messages": chat_of(reply)} for reply in replies])


def suited(tokenizer, file):
    return Cache(CacheSettings()).with_template_for([[str(file)]], tokenizer)


@pytest.mark.parametrize("thought", ["field", "tags", "bare closing tag"])
def test_mixed_replies_get_a_switch_that_is_off(tokenizer, tmp_path, thought):
    taught = suited(tokenizer, data(tmp_path, *["direct"] * 2000, thought))
    for thinking, ending in ((None, DIRECT), (False, DIRECT), (True, OPEN)):
        assert ChatFormat(taught, thinking).text(QUESTION, prompt=True).endswith(ending)
    chat = ChatFormat(taught)
    assert chat.last_reply(chat_of("direct")) == "tokens<|im_end|>"
    assert chat.last_reply(chat_of(thought)) == "<think>\nwhat comes next\n</think>\n\ntokens<|im_end|>"


def test_a_model_that_never_answered_directly_thinks_by_default(tokenizer, tmp_path):
    assert ChatFormat(suited(tokenizer, data(tmp_path, "field"))).text(QUESTION, prompt=True).endswith(OPEN)


def test_without_thoughts_there_is_no_switch_and_both_flags_say_so(tokenizer, tmp_path):
    assert suited(tokenizer, data(tmp_path, "direct")) == tokenizer
    assert "--no-thinking has no effect" in ChatFormat(tokenizer, thinking=False).warning
    with pytest.raises(InputError, match="--thinking has no effect"):
        ChatFormat(tokenizer, thinking=True)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_switch_reaches_the_model_through_a_resume(trained_run, tmp_path, cli, is_prepared):
    chats = data(tmp_path, "direct", "field")
    if is_prepared:
        cli("prepare", chats, "--tokenizer", trained_run, "--out", chats := tmp_path / "store")
    options = {"init_from": trained_run, "tokenizer": trained_run, "model": None, "max_seq_len": 96, "steps": 2}
    for stop in (1, None):
        train(chats, tmp_path / "run", stop_after=stop, divergence_guard=False, **options)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    for thinking, ending in ((False, DIRECT), (True, OPEN)):
        assert ChatFormat(load_tokenizer(tmp_path / "run"), thinking).text(QUESTION, prompt=True).endswith(ending)
        asked = theirs.apply_chat_template(
            QUESTION, add_generation_prompt=True, tokenize=False, enable_thinking=thinking
        )
        assert asked.endswith(ending)
    assert cli("generate", tmp_path / "run", "--prompt", "a", "--thinking", "--max-new-tokens", 1).startswith("<think>")
