"""What a name stands for on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path


def is_address(name: str | Path) -> bool:
    """Whether it names something on another machine. A `Path` keeps only one of an address's two slashes."""
    return bool(re.match(r"[a-z][a-z\d+]+:/", str(name), re.IGNORECASE))


def is_in_bucket(name: str | Path) -> bool:
    """Whether it is an address in a bucket of S3, Google or Hugging Face."""
    return bool(re.match(r"(s3|gs)://?|hf://?buckets/", str(name), re.IGNORECASE))


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All that is under `folder`, also behind links, in the order of the names. A link back up is not entered."""
    above |= {folder.resolve(), *folder.resolve().parents}
    for entry in sorted(folder.iterdir()):
        yield entry
        if is_open_folder(entry) and entry.resolve() not in above:
            yield from walk(entry, above)


def is_open_folder(path: Path) -> bool:
    """Whether it is a folder that this user may look into."""
    return os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)  # noqa: PTH112  (Path.is_dir may raise)
