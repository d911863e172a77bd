import hashlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.batch import BatchSize
from minimind_ds.data.sample.collate import collate
from minimind_ds.data.sample.examples import IGNORE, Texts, kept_tokens
from minimind_ds.data.sample.held_out import held_out_documents
from minimind_ds.data.sample.layout import fill, lay_out, split
from minimind_ds.data.sample.prefetch import Prefetcher
from minimind_ds.data.sample.sampler import WINDOW_SIZE, Position, Sampler
from minimind_ds.data.sample.shuffle import permuted


class NumberedStore(SimpleNamespace):
    """Each token is its own place in the store, so a target tells where it came from."""

    def __init__(self, sizes):
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        super().__init__(offsets=offsets, tokens=np.arange(offsets[-1]), fingerprint="")

    def __len__(self):
        return len(self.offsets) - 1


def targets_of(layouts, documents):
    batches = [collate(layout, documents) for layout in layouts]
    for batch in batches:
        real = batch.targets != IGNORE
        assert (batch.targets[real] == batch.inputs.flatten()[batch.target_indices[real]] + 1).all()
        assert batch.offsets.unique().tolist()[:-1] == (batch.positions.flatten() == 0).nonzero().flatten().tolist()
    for layout, batch in zip(layouts, batches, strict=True):
        assert int((~batch.is_padding).sum()) == layout.real_positions
    return Counter(target for batch in batches for target in batch.targets[batch.targets != IGNORE].tolist())


@given(
    sizes=st.lists(st.integers(2, 70), min_size=1, max_size=40),
    width=st.integers(8, 32),
    rows=st.integers(1, 12),
    micro=st.integers(1, 6),
    ranks=st.integers(1, 5),
    window=st.integers(1, 50),
    seed=st.integers(0, 2**63 - 1),
)
def test_every_target_once_an_epoch_within_budget_on_any_layout(sizes, width, rows, micro, ranks, window, seed):
    store = NumberedStore(sizes)
    documents = Texts(store, width)
    seen = Counter()
    for step in Sampler(documents, seed, window).epoch_steps(rows):
        alone = targets_of(lay_out(step.rows, BatchSize(rows, rows, 1), "packed", width)[0], documents)
        assert step.targets == sum(alone.values())
        for batching in ("packed", "bucketed", "padded"):
            by_rank = lay_out(step.rows, BatchSize(rows, micro, ranks), batching, width)
            layouts = [layout for own in by_rank for layout in own]
            assert len(by_rank) == ranks
            assert len({len(own) for own in by_rank}) == 1
            assert all(layout.height * layout.width <= micro * width for layout in layouts)
            assert targets_of(layouts, documents) == alone == targets_of(split(layouts, width), documents)
        seen += alone
    assert seen == Counter(set(store.tokens.tolist()) - set(store.offsets.tolist()))
    assert documents.targets == len(seen)


@given(sizes=st.lists(st.integers(2, 70), min_size=1, max_size=40), rows=st.integers(1, 9), skip=st.integers(0, 20))
def test_a_position_alone_gives_the_next_step(sizes, rows, skip):
    documents = Texts(NumberedStore(sizes), 16)
    steps = Sampler(documents, 3, 7).steps(Position(), rows)
    wanted = [next(steps) for _ in range(skip + 1)][-1]
    got = Sampler(documents, 3, 7).step(wanted.start, rows)
    assert np.array_equal(np.concatenate(got.rows), np.concatenate(wanted.rows))
    assert got.end == wanted.end


@given(count=st.integers(1, 3000), key=st.integers(0, 2**64))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(permuted(np.arange(count), count, key)) == list(range(count))


def test_the_plan_never_changes_between_releases():
    assert permuted(np.arange(8), 100, 0, 0).tolist() == [5, 70, 2, 56, 78, 88, 23, 72]
    sizes = [2 + hashlib.sha256(bytes([i])).digest()[0] for i in range(200)]
    assert Sampler(Texts(NumberedStore(sizes), 128), 0).digest(Position(1, 0, 0)) == "e4c9682352c29f10"


@given(sizes=st.lists(st.integers(2, 70), min_size=1, max_size=300))
def test_the_held_out_split_shares_no_document_with_training(sizes):
    store = NumberedStore(sizes)
    held_out = held_out_documents(store)
    train, valid = Texts(store, 16, without=held_out), Texts(store, 16, only=held_out)
    assert sorted([*train.ids(np.arange(train.count)), *valid.ids(np.arange(valid.count))]) == list(range(len(sizes)))
    assert train.targets + valid.targets == sum(sizes) - len(sizes)
    assert train.targets > 0


def test_fill_by_batching_mode():
    sizes = np.random.default_rng(0).lognormal(5.2, 0.8, 3000).astype(int) + 2
    step = Sampler(Texts(NumberedStore(sizes), 512), 0).step(Position(), 64)
    fills = [fill(lay_out(step.rows, BatchSize(64, 8, 1), mode, 512)) for mode in ("packed", "bucketed", "padded")]
    assert fills[0] > 0.98 > fills[1] > 0.85 > 0.6 > fills[2]


def test_a_step_deep_in_100_million_documents_reads_one_window():
    class Vast:
        count, max_seq_len, asked = 100_000_000, 512, 0
        ids = staticmethod(lambda places: places)
        count_targets = staticmethod(len)

        def lengths(self, documents):
            self.asked += len(documents)
            return documents % 700 + 1

    documents = Vast()
    assert len(Sampler(documents, 0).step(Position(3, 5000, 100), 64).rows) == 64
    assert documents.asked <= WINDOW_SIZE


@pytest.mark.parametrize(
    ("mask", "kept"),
    [("..##..##.", 8), ("..##...###", 4), ("...#########", 9), (".........###", 0), ("..#######.#", 9)],
)
def test_a_conversation_is_cut_after_the_last_reply_that_fits(mask, kept):
    assert kept_tokens(np.array([mark == "#" for mark in mask]), max_seq_len=8) == kept


def test_the_prefetcher_keeps_order_and_passes_errors_on():
    prefetcher = Prefetcher(1 // (2 - number) for number in range(9))
    assert [prefetcher.take(), prefetcher.take()] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        prefetcher.take()
    prefetcher.close()
