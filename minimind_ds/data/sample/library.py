"""The token-budget sampler for other people's training loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.packing import LENGTH, cut, pack

# A piece of a document: its token ids, and its labels.
Row = list[tuple[list[int], list[int]]]


def _ids_and_labels(record: Any) -> tuple[Any, Any]:
    if isinstance(record, Mapping):
        return record["input_ids"], record.get("labels", record["input_ids"])
    return record, record


class TokenBudgetSampler(torch.utils.data.Dataset[Row]):
    """A data set of rows of at most `max_seq_len` tokens, each packed from the documents of `dataset`.

    A batch of n rows is thus a budget of n x `max_seq_len` tokens, under any loader or distributed sampler.
    A record is a list of token ids, or a mapping with `input_ids` and perhaps `labels`. One longer than a row
    is cut into pieces that overlap by a token, so every token but a document's first is a target exactly once.
    """

    def __init__(self, dataset: Any, max_seq_len: int = 512, seed: int = 0) -> None:
        if max_seq_len < 2:
            raise ValueError("max_seq_len must be at least 2: an input and its target")
        self._dataset = dataset
        sizes = np.array([len(_ids_and_labels(dataset[index])[0]) for index in range(len(dataset))], np.int64)
        pieces = cut(np.arange(len(sizes)), np.maximum(sizes - 1, 0), max_seq_len - 1)
        self._rows = pack(pieces, pieces[:, LENGTH] + 1, max_seq_len, seed)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        row = []
        for document, start, length in self._rows[range(len(self))[index]].tolist():
            ids, labels = _ids_and_labels(self._dataset[document])
            span = slice(start, start + length + 1)
            row.append((np.asarray(ids[span]).tolist(), np.asarray(labels[span]).tolist()))
        return row


class Collator:
    """Rows of a `TokenBudgetSampler` as the keyword arguments of a transformers causal language model.

    transformers keeps documents apart when `position_ids` restart and there is neither a mask nor a cache.
    """

    def __init__(self, max_seq_len: int = 512, pad_id: int = 0) -> None:
        self._width, self._pad_id = max_seq_len, pad_id

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        ids = torch.full((len(rows), self._width), self._pad_id)
        labels = torch.full_like(ids, IGNORE)
        positions = torch.arange(self._width).repeat(len(rows), 1)
        for index, row in enumerate(rows):
            if sum(len(tokens) for tokens, _ in row) > self._width:
                raise ValueError(f"a row is over {self._width} tokens; give the sampler and collator one max_seq_len")
            end = 0
            for tokens, targets in row:
                start, end = end, end + len(tokens)
                ids[index, start:end] = torch.tensor(tokens)
                labels[index, start + 1 : end] = torch.tensor(targets[1:])
                positions[index, end:] = torch.arange(self._width - end)
        return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}
