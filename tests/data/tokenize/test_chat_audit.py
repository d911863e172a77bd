"""What a chat template drops is counted, and never trained on as an empty reply."""

import json
from dataclasses import replace

import pytest
from helpers import train, write_jsonl

from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.read.documents import Conversation
from minimind_ds.data.sample.stored import with_mask
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.tokenize import chat as chat_module
from minimind_ds.data.tokenize import tokenizer as tokenizer_module
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError

# Writes only each message's content, and closes replies with a token that is not EOS.
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
QUESTION, CALL = {"role": "user", "content": "?"}, {"name": "weather", "arguments": {"city": "Oslo"}}


def stored(folder, tokenizer, *records, **options):
    return Cache(CacheSettings(**options)).store_for([str(write_jsonl(folder / "a.jsonl", records))], tokenizer)


def test_only_unmarked_replies_are_targets(tmp_path, tokenizer):
    turns = [QUESTION, {"role": "assistant", "content": "5", "weight": 0}, QUESTION, {"from": "gpt", "value": "4"}]
    shown = with_mask(stored(tmp_path, tokenizer, {"messages": turns}), 0)
    assert (shown.count("⟦"), shown.count("⟦4<|im_end|>⟧")) == (1, 1)


def test_dropped_calls_thoughts_results_and_tools_are_refused_or_counted(tmp_path, tokenizer):
    call = {"role": "assistant", "tool_calls": [CALL]}
    answer = {"role": "assistant", "content": "Sunny.", "reasoning_content": "It says so."}
    records = [{"messages": [QUESTION, call], "tools": [{"name": "weather"}]}, {"messages": [QUESTION, call, answer]}]
    assert stored(tmp_path, tokenizer, *records).warnings == []
    with pytest.raises(InputError, match="line 1: the chat template does not write this conversation's tools"):
        stored(tmp_path, replace(tokenizer, own_chat_template=PLAIN), *records)
    store = stored(tmp_path, replace(tokenizer, own_chat_template=PLAIN), *records, skip_bad=True)
    assert store.not_trained["turns"] == {"lost tools": 1, "lost tool call": 2, "lost reasoning": 1}
    assert (len(store), store.not_trained["records"], len(store.warnings)) == (1, {"template": 1}, 7)
    assert with_mask(store, 0).partition("⟦")[2] == "Sunny.<|endoftext|>⟧"


def test_the_date_is_defined_and_never_changes(tokenizer):
    chat = ChatFormat(replace(tokenizer, own_chat_template="{{ strftime_now('%d %b %Y') }}" + PLAIN))
    assert chat.text([QUESTION]).startswith("01 Jan 2025<|im_start|>")


@pytest.mark.parametrize(
    ("opening", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "without end"),
        ("{% set s = 'x' * 9999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}", "without end"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "without end"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 1 // (messages | length - 1) }}", "ZeroDivisionError"),
    ],
)
def test_a_template_that_hangs_or_crashes_is_refused(tokenizer, opening, cause):
    with pytest.raises(InputError, match=cause):
        ChatFormat(replace(tokenizer, own_chat_template=opening + PLAIN))


@pytest.mark.parametrize("part", range(20, 34))
def test_a_long_conversation_is_encoded_in_parts_that_cut_no_special_token(tokenizer, monkeypatch, part):
    for module in (chat_module, tokenizer_module):
        monkeypatch.setattr(module, "PART_CHARACTERS", part)
    chat = ChatFormat(tokenizer)
    rendered = chat.render(Conversation([QUESTION, {"role": "assistant", "content": "模型" * 40}]))
    ((ids, mask),) = chat.encode([rendered])
    assert (tokenizer.decode(ids.tolist()), ids.tolist().count(tokenizer.eos_id)) == (rendered.text, 2)
    assert tokenizer.decode(ids[mask].tolist()) == "模型" * 40 + "<|im_end|>"


def test_every_export_stops_where_replies_end(chats, tokenizer, tmp_path, cli):
    gguf = pytest.importorskip("gguf")
    replace(tokenizer, own_chat_template=PLAIN).save(tmp_path)
    train(chats, tmp_path / "run", tokenizer=tmp_path, max_seq_len=64, steps=1)
    for name in ("hf", "a.gguf"):
        cli("export", tmp_path / "run", "--out", tmp_path / name)
    closer = tokenizer.vocabulary["<|endoftext|>"]
    for folder in ("run/model", "hf"):
        assert closer in json.loads((tmp_path / folder / "generation_config.json").read_text())["eos_token_id"]
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["tokenizer.ggml.eot_token_id"].contents() == closer


@pytest.mark.parametrize("unknown", ["<unk>", None])
def test_text_that_the_tokenizer_cannot_spell_is_refused(tmp_path, unknown):
    from tokenizers import Tokenizer, models

    vocabulary = {"</s>": 0, "a": 1} | ({unknown: 2} if unknown else {})
    Tokenizer(models.BPE(vocabulary, [], unk_token=unknown)).save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert stored(tmp_path, tokenizer, "aaaa").warnings == []
    with pytest.raises(InputError, match=r"cannot spell [\d.]+% of the text \(2 times\)"):
        stored(tmp_path, tokenizer, "aaaa你好")
