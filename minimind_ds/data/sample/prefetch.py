"""Run an iterator a little ahead of its reader, in a thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Keeps `depth` items of an endless iterator ready."""

    def __init__(self, endless: Iterator[Item], depth: int = 2) -> None:
        self._items = endless
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead = deque(self._worker.submit(next, endless) for _ in range(depth))

    def take(self) -> Item:
        """The next item, or the iterator's error."""
        self._ahead.append(self._worker.submit(next, self._items))
        return self._ahead.popleft().result()

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
