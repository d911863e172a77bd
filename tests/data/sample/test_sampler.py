import hashlib
import re
from collections import Counter
from itertools import takewhile
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.batch import IGNORE, BatchSize
from minimind_ds.data.sample.collate import collate
from minimind_ds.data.sample.examples import Texts, cut_conversations
from minimind_ds.data.sample.layout import fill, lay_out, split
from minimind_ds.data.sample.packing import permuted
from minimind_ds.data.sample.sampler import WINDOW_SIZE, Position, Sampler
from minimind_ds.data.sample.validation import evenly_spaced, held_out_documents, scattered
from minimind_ds.data.store.checksums import CheckedArray
from minimind_ds.train.loader import Prefetcher


class NumberedStore(SimpleNamespace):
    """Each token is its own place in the store, so a target tells where it came from."""

    def __init__(self, sizes):
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        super().__init__(offsets=CheckedArray(offsets, None, None), tokens=np.arange(offsets[-1]), fingerprint="")
        self.examples, self.kind = len(sizes), "text"

    def __len__(self):
        return len(self.offsets) - 1

    def span_of(self, document):
        return slice(int(self.offsets[document]), int(self.offsets[document + 1]))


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
    assert seen == Counter(set(store.tokens.tolist()) - set(store.offsets[:].tolist()))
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
    assert Sampler(Texts(NumberedStore(sizes), 128), 0, 100).digest(Position(1, 1, 0)) == "9face0ee656a053f"


def test_a_long_documents_pieces_are_spread_over_the_epoch():
    sampler = Sampler(Texts(NumberedStore([12] * 17_000 + [100_000]), 64), 0)
    of_the_book = [int((step.pieces[:, 0] == 17_000).sum()) for step in sampler.epoch_steps(16)]
    tenths = [part.sum() for part in np.array_split(of_the_book, 10)]
    assert max(tenths) < 1.5 * min(tenths)


def test_a_window_of_books_is_no_larger_than_one_of_short_texts():
    books = NumberedStore([2])
    books.offsets, books.tokens = CheckedArray(np.arange(20_001) * 200_000, None, None), range(4 * 10**9)
    assert len(Sampler(Texts(books, 512), 0).window(0, 7).pieces) < 1.01 * WINDOW_SIZE


@given(sizes=st.lists(st.integers(2, 70), min_size=1, max_size=300))
def test_the_held_out_bpe_dropouts_no_document_with_training(sizes):
    store = NumberedStore(sizes)
    held_out = held_out_documents(store)
    train, valid = Texts(store, 16, without=held_out), Texts(store, 16, only=held_out)
    assert sorted([*train.ids(np.arange(train.count)), *valid.ids(np.arange(valid.count))]) == list(range(len(sizes)))
    assert train.targets + valid.targets == sum(sizes) - len(sizes)
    assert train.targets > 0
    pieces = train.pieces_in(np.arange(train.slots))
    assert (pieces[:, 2].sum(), set(pieces[:, 0]) & set(held_out)) == (train.targets, set())


@given(count=st.integers(0, 200), spare=st.integers(0, 10**10))
def test_scattered_examples_stay_distinct_and_in_the_data(count, spare):
    among = count + spare
    places = [-1, *scattered(evenly_spaced(count, among), among), among]
    assert len(places) == count + 2 and (np.diff(places) > 0).all()


def test_fill_by_batching_mode():
    sizes = np.random.default_rng(0).lognormal(5.2, 0.8, 3000).astype(int) + 2
    step = Sampler(Texts(NumberedStore(sizes), 512), 0).step(Position(), 64)
    fills = [fill(lay_out(step.rows, BatchSize(64, 8, 1), mode, 512)) for mode in ("packed", "bucketed", "padded")]
    assert fills[0] > 0.98 > fills[1] > 0.85 > 0.6 > fills[2]


def test_a_step_deep_in_100_million_documents_reads_one_window():
    class Vast:
        slots, targets, max_seq_len, asked = 100_000_000, 25_000_000_000, 512, 0
        targets_of = staticmethod(lambda pieces: pieces[:, 2])

        def pieces_in(self, slots):
            self.asked += len(slots)
            return np.stack([slots, 0 * slots, slots % 500 + 1], axis=1)

    documents = Vast()
    assert len(Sampler(documents, 0).step(Position(3, 5000, 100), 64).rows) == 64
    assert documents.asked <= WINDOW_SIZE


@pytest.mark.parametrize(
    ("mask", "kept"),
    [("..##..##.", 8), ("..##...###", 4), ("...#########", 9), (".........###", 0), ("..#######.#", 9)],
)
def test_a_conversation_is_cut_after_the_last_reply_that_fits(mask, kept):
    assert cuts_of([mask], 8).kept_tokens.tolist() == [kept]


def cuts_of(masks, max_seq_len):
    offsets = np.cumsum([0, *map(len, masks)])
    return cut_conversations(np.array([mark == "#" for mark in "".join(masks)]), offsets, max_seq_len)


@given(masks=st.lists(st.text(".#", min_size=1, max_size=20).map(".".__add__), min_size=1), width=st.integers(1, 20))
def test_many_conversations_are_cut_as_each_would_be_alone(masks, width):
    wanted = []
    for mask in masks:
        ends = [reply.end() for reply in re.finditer("#+", mask) if reply.end() <= width + 1]
        kept = ends[-1] if ends else width + 1 if "#" in mask[: width + 1] else 0
        wanted.append((kept, mask[:kept].count("#"), mask[kept:].count("#")))
    assert list(zip(*cuts_of(masks, width), strict=True)) == wanted


def test_the_prefetcher_keeps_order_and_passes_errors_on():
    prefetcher = Prefetcher(1 // (2 - number) for number in range(9))
    assert [prefetcher.take(), prefetcher.take()] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        prefetcher.take()
    prefetcher.close()


@given(gaps=st.sets(st.integers(0, 29), max_size=10), rows_per_step=st.integers(1, 9))
def test_steps_of_any_size_leave_out_exactly_the_rows_that_are_passed_over(gaps, rows_per_step):
    sampler = Sampler(Texts(NumberedStore([9] * 40), 8), 0, 10)  # four windows of ten rows
    rows = list(sampler.epoch_steps(1))
    steps = sampler.steps(Position(), rows_per_step, [(rows[gap].start, rows[gap].end) for gap in gaps])
    taken = [row.tolist() for step in takewhile(lambda step: not step.start.epoch, steps) for row in step.rows]
    assert taken == [row.rows[0].tolist() for number, row in enumerate(rows) if number not in gaps]


@given(rows=st.integers(1, 40), cap=st.integers(1, 16), ranks=st.integers(1, 4), factor=st.integers(1, 32))
def test_narrower_rows_never_put_more_positions_into_a_micro_batch(rows, cap, ranks, factor):
    size = BatchSize(rows, cap, ranks)
    assert size.in_narrower_rows(factor).micro_batch_size <= factor * size.micro_batch_size
    assert size.in_narrower_rows(factor).accumulation_steps <= size.accumulation_steps
    assert size.in_narrower_rows(1).micro_batch_size == size.micro_batch_size
