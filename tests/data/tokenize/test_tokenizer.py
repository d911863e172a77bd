import io
import json
import random

import pytest
import sentencepiece
from helpers import sentences
from hypothesis import example, given
from hypothesis import strategies as st

from minimind_ds.data.tokenize import sentencepiece_model
from minimind_ds.data.tokenize import tokenizer as tokenizer_module
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.data.tokenize.tokenizer_training import RESERVED, sample, train_tokenizer
from minimind_ds.errors import InputError

HARD = "  def f():\n\t return '你好，（世界）！'  \r\n\n ▁ ① ｆ \x00 😀 <|im_end|> <0x41> <unk> <think>"


@given(text=st.text())
@example(text=HARD)
def test_the_round_trip_is_exact_and_text_stays_text(tokenizer, byte_level_tokenizer, text):
    for each in (tokenizer, byte_level_tokenizer):
        ids = each.encode(text)
        assert each.decode(ids) == text
        assert each.token_bytes[ids].sum() == len(text.encode())
        assert not set(ids) & set(each.specials.values())


@given(text=st.text("the modl rsaw\n模型，1", max_size=60))
def test_ids_are_sentencepieces_own(tokenizer, text):
    assert tokenizer.encode(text) == sentencepiece.SentencePieceProcessor(model_proto=tokenizer.sentencepiece).encode(
        text
    )


def test_chat_thinking_and_tool_tokens_are_reserved(tokenizer):
    assert (tokenizer.bos, tokenizer.bos_id, tokenizer.eos, tokenizer.eos_id) == ("<|im_start|>", 1, "<|im_end|>", 2)
    assert all(len(tokenizer.encode(token)) == 1 for token in RESERVED)


def test_more_characters_than_the_vocabulary_and_almost_no_text_both_train():
    rng = random.Random(0)
    chinese = ["".join(chr(0x4E00 + int(rng.paretovariate(0.3)) % 5000) for _ in range(5000)) for _ in range(10)]
    for texts in (chinese, ["x"]):
        trained = train_tokenizer(texts, 400)
        assert trained.size <= 400
        assert trained.decode(trained.encode(texts[0])) == texts[0]


def test_the_sample_is_bounded_spread_and_repeatable():
    texts = [f"{number:09d} " for number in range(5000)]
    kept = sample(texts, limit=2000)
    assert kept == sample(texts, limit=2000)
    assert len(kept) == 200
    assert 70 < sum(int(text) < 2500 for text in kept) < 130


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_users_sentencepiece_model_keeps_its_ids(tmp_path, kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200)), model_writer=model, model_type=kind, vocab_size=55, minloglevel=2
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    loaded, original = load_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert (loaded.bos, loaded.eos) == ("<s>", "</s>")
    assert all(loaded.encode(text) == original.encode(text) for text in sentences(50, seed=1))


def test_saving_keeps_the_fingerprint_and_two_of_a_size_differ(tokenizer, tmp_path):
    tokenizer.save(tmp_path, with_sentencepiece=True)
    assert {load_tokenizer(tmp_path / name).fingerprint for name in ("", "tokenizer.model")} == {tokenizer.fingerprint}
    first, second = (
        train_tokenizer([text.upper() if upper else text for text in sentences(99)], 320) for upper in (0, 1)
    )
    assert first.size == second.size
    assert first.fingerprint != second.fingerprint


def test_long_texts_are_encoded_in_parts_without_loss(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "PART_CHARACTERS", 20)
    texts = ["\n".join(sentences(5)), "模" * 99, "a"]
    assert [tokenizer.decode(ids[1:-1].tolist()) for ids in tokenizer.encode_documents(texts)] == texts


@pytest.mark.parametrize(("name", "content"), [("t.model", "junk"), ("t.model", ""), ("t.json", "{}"), ("t.json", "[")])
def test_what_is_no_tokenizer_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=name):
        load_tokenizer(tmp_path / name)


def with_pieces(tokenizer, *pieces, score=0):
    """As the usual script for adding words does it, which gives each a score of 0."""
    model = sentencepiece_model._parse(tokenizer.sentencepiece)
    for piece in pieces:
        model.pieces.add(piece=piece, score=score)
    return model.SerializeToString()


def test_tied_scores_give_sentencepieces_ids_or_are_refused(tokenizer, tmp_path):
    (tmp_path / "own.model").write_bytes(with_pieces(tokenizer, "河", "边", "上", "边上", "河边"))
    with pytest.raises(InputError, match="ids differ on '河边上'"):
        load_tokenizer(tmp_path)
    spaces = ("▁" * length for length in (2, 4, 8, 5, 3, 6, 7))  # Llama's runs of spaces are tied for the last place
    harmless = with_pieces(tokenizer, "河", "边", "河边", *spaces, score=-1e9)
    (tmp_path / "own.model").write_bytes(harmless)
    loaded, original = load_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=harmless)
    assert all(loaded.encode(f"河边{' ' * n}河") == original.encode(f"河边{' ' * n}河") for n in range(30))


@pytest.mark.parametrize("main_file", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_only_the_files_beside_it_have(tokenizer, tmp_path, main_file, listed_in):
    (tmp_path / main_file).write_bytes(
        tokenizer.sentencepiece if "model" in main_file else tokenizer.definition.encode()
    )
    config = {"eos_token": "<|end|>", "chat_template": "own"}
    if listed_in == "added_tokens.json":
        (tmp_path / listed_in).write_text(json.dumps({"<|end|>": tokenizer.size}))
    else:
        config["added_tokens_decoder"] = {tokenizer.size: {"content": "<|end|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    loaded = load_tokenizer(tmp_path)
    assert (loaded.eos_id, loaded.specials["<|end|>"], loaded.chat_template) == (tokenizer.size, tokenizer.size, "own")
    assert loaded.encode(HARD) == tokenizer.encode(HARD)
