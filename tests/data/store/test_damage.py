"""Damage to a store is found before it is trained on."""

import errno
import fcntl
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT, metrics, on_ranks, resolved, saved_steps, sentences, train, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.data.sample.stored import stored_examples
from minimind_ds.data.store import token_store
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.store.token_store import StoreDamaged, TokenStore
from minimind_ds.errors import InputError


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place % len(data)] ^= 1
    file.write_bytes(data)


def read_all(path):
    examples = stored_examples(TokenStore(path), 64)
    for step in Sampler(examples, 0).epoch_steps(64):
        for piece in each_piece(step.pieces):
            examples.read(piece)


@pytest.fixture(scope="module")
def stores(corpus, chats, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    for name, data in (("text", corpus), ("chat", chats)):
        Cache(CacheSettings()).store_for([str(data)], tokenizer, folder / name)
    return folder


FILES = ["text/tokens.bin", "text/offsets.bin", "text/checksums.bin", "chat/masks.bin", "chat/offsets.bin"]


@settings(max_examples=30)
@given(name=st.sampled_from(FILES), place=st.integers(0, 10**6), is_large=st.booleans())
def test_any_flipped_bit_is_found_at_once_or_on_reading(stores, name, place, is_large):
    file = stores / name
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_store, "CHECKED_AT_ONCE_BYTES", 0 if is_large else 1 << 30)
        flip(file, place)
        try:
            with pytest.raises(StoreDamaged, match="fails its checksum"):
                (read_all if is_large else TokenStore)(file.parent)
        finally:
            flip(file, place)


def test_a_store_of_the_first_release_is_held_against_its_fingerprint(tmp_path):
    store = shutil.copytree(ROOT / "tests/fixtures/format-1/store", tmp_path / "store")
    flip(store / "tokens.bin", 100)
    with pytest.raises(StoreDamaged, match="fingerprint"):
        TokenStore(store)


def drop_a_key(path):
    manifest = json.loads(path.read_text())
    del manifest["dtype"]
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("stores/*/tokens.bin", lambda path: flip(path, 9)),
        ("stores/*/store.json", drop_a_key),
        ("stores/*/tokenizer.json", lambda path: path.write_text("{")),
        ("tokenizers/*.model", lambda path: path.write_bytes(path.read_bytes()[:2000])),
    ],
)
def test_the_cache_builds_again_what_is_damaged(corpus, cli, tmp_path, pattern, damage):
    command = ("prepare", corpus, "--vocab-size", 400, "--cache-dir", tmp_path, "--json")
    before = cli(*command)
    (file,) = tmp_path.glob(pattern)
    whole = file.read_bytes()
    damage(file)
    assert cli(*command) == before
    assert file.read_bytes() == whole


def meet_damage_in_mid_run(folder):
    token_store.CHECKED_AT_ONCE_BYTES = 0
    with pytest.raises(StoreDamaged, match="The same command builds the store again"):
        train(Path(folder) / "a.jsonl", Path(folder) / "run", deepspeed_config="zero3.json", **options(folder))


def options(folder):
    return {"valid": Path(folder) / "valid.jsonl", "cache_dir": Path(folder) / "cache", "tokens_per_step": 64}


def test_damage_that_one_rank_meets_in_mid_run_saves_stops_and_is_mended(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", sentences(3000))
    write_jsonl(tmp_path / "valid.jsonl", sentences(5, seed=1))
    train(data, tmp_path / "run", steps=10_000, stop_after=1, **options(tmp_path))
    tokens = max(tmp_path.glob("cache/stores/*/tokens.bin"), key=lambda path: path.stat().st_size)
    flip(tokens, 30_000)
    on_ranks(2, meet_damage_in_mid_run, tmp_path)
    last = saved_steps(tmp_path / "run")[-1]
    assert last == len(metrics(tmp_path / "run")) > 1
    for out in ("run", "whole"):
        train(data, tmp_path / out, steps=10_000, stop_after=last + 2, **options(tmp_path))
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)


def test_a_new_run_refuses_the_first_releases_conversations(chats, tmp_path, cli):
    cli("prepare", chats, "--out", tmp_path / "store")
    manifest = json.loads((tmp_path / "store/store.json").read_text())
    del manifest["reader_version"]
    (tmp_path / "store/store.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="replies that were marked as bad"):
        resolved(tmp_path / "store", tmp_path / "run", max_seq_len=None)
    assert cli("prepare", tmp_path / "store", "--json")["documents"] == 120


def test_a_cache_that_has_the_store_needs_no_lock_and_no_locking_is_named(corpus, chats, cli, tmp_path, monkeypatch):
    before = cli("prepare", corpus, "--cache-dir", tmp_path, "--json")

    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert cli("prepare", corpus, "--cache-dir", tmp_path, "--json") == before
    with pytest.raises(InputError, match="does not support file locking"):
        cli("prepare", chats, "--cache-dir", tmp_path)


def test_two_prepares_with_one_out_and_their_own_caches(corpus, tokenizer, tmp_path):
    def prepare(number):
        cache = Cache(CacheSettings(cache_dir=tmp_path / f"cache{number}"))
        return cache.store_for([str(corpus)], tokenizer, tmp_path / "out/store").fingerprint

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(prepare, range(3)))) == 1
