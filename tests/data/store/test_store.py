import gzip
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from helpers import sentences, train, write_jsonl

from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.errors import InputError


def test_a_store_is_built_once_until_its_files_change(tmp_path, tokenizer):
    said, file = [], write_jsonl(tmp_path / "a.jsonl", sentences(20))
    cache = Cache(CacheSettings(cache_dir=tmp_path / "cache"), said.append)
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(lambda _: cache.store_for([str(file)], tokenizer), range(3)))
    assert len(said) == 1
    first = stores[0].tokens[: stores[0].offsets[1]].tolist()
    assert first == [tokenizer.bos_id, *tokenizer.encode(sentences(20)[0]), tokenizer.eos_id]
    write_jsonl(file, sentences(21))
    assert len(cache.store_for([str(file)], tokenizer)) == 21


def test_prepare_gives_one_fingerprint_for_one_text(tmp_path, corpus, cli):
    (tmp_path / "other.gz").write_bytes(gzip.compress(corpus.read_text().replace("\n", "\r\n").encode("utf-16")))
    files = (corpus, tmp_path / "other.gz")
    first, second = (cli("prepare", file, "--out", tmp_path / file.stem, "--json") for file in files)
    assert first == second
    assert first["documents"] == 200
    assert first["tokens"] == len(TokenStore(tmp_path / "text").tokens)


def test_a_failed_build_and_other_data_leave_the_earlier_store_whole(tmp_path, corpus, cli):
    data = tmp_path / "data.jsonl"
    data.write_text(corpus.read_text())
    before = cli("prepare", data, "--out", tmp_path / "store", "--json")
    data.write_text(corpus.read_text() + "{")
    with pytest.raises(InputError, match="line 201"):
        cli("prepare", data, "--out", tmp_path / "store", "--tokenizer", tmp_path / "store")
    with pytest.raises(InputError, match=r"is a store of .*data.jsonl. Choose another --out"):
        cli("prepare", corpus, "--out", tmp_path / "store")
    assert cli("prepare", tmp_path / "store", "--json") == before
    assert sorted(path.name for path in tmp_path.iterdir() if path.suffix != ".lock") == ["data.jsonl", "store"]
    with pytest.raises(InputError, match="not a token store"):
        cli("prepare", corpus, "--out", tmp_path)


def test_a_store_is_refused_with_another_tokenizer_or_cut_off(tmp_path, corpus, cli, byte_level_tokenizer):
    cli("prepare", corpus, "--out", tmp_path / "store")
    with pytest.raises(InputError, match="was prepared with tokenizer"):
        Cache(CacheSettings()).store_for([str(tmp_path / "store")], byte_level_tokenizer)
    (tmp_path / "store/tokens.bin").write_bytes(b"\0\0")
    with pytest.raises(InputError, match="cut off"):
        TokenStore(tmp_path / "store")


def test_a_chat_store_is_refused_under_another_template(chats, tokenizer, tmp_path):
    cache = Cache(CacheSettings())
    cache.store_for([str(chats)], tokenizer, tmp_path / "store")
    with pytest.raises(InputError, match="another chat template"):
        cache.store_for([str(tmp_path / "store")], replace(tokenizer, own_chat_template="other"))


def test_prepare_shows_masks_and_what_short_rows_lose(chats, cli, tmp_path):
    facts = cli("prepare", chats, "--show", 1, "--max-seq-len", 32, "--json")
    assert facts["samples"][0].count("<|im_start|>assistant\n⟦") == facts["samples"][0].count("<|im_end|>⟧") == 1
    assert "of the assistant's tokens" in facts["notes"][0]
    with pytest.raises(InputError, match="Raise --max-seq-len"):
        train(chats, tmp_path, max_seq_len=8, skip_bad=True)


def test_the_cache_keeps_only_what_the_files_give_now(corpus, trained_run, cli, tmp_path):
    def prepare(data, *words):
        cli("prepare", data, "--cache-dir", tmp_path / "cache", "--vocab-size", 400, *words)
        return [len(list(tmp_path.glob(pattern))) for pattern in ("cache/stores/[!.]*", "cache/tokenizers/*.model")]

    data = write_jsonl(tmp_path / "a.jsonl", sentences(30))
    prepare(corpus), prepare(data)
    assert prepare(data, "--tokenizer", trained_run) == [3, 2]
    for count in (31, 32):
        assert prepare(write_jsonl(data, sentences(count))) == [2, 2]
