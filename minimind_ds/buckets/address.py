"""A place in a bucket."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from minimind_ds.errors import InputError
from minimind_ds.paths import is_in_bucket

BUCKET_NAME = re.compile(r"\w[\w.-]*")
FORMS = "s3://BUCKET/PATH, gs://BUCKET/PATH or hf://buckets/OWNER/NAME/PATH"


@dataclass(frozen=True)
class Address:
    """A file or a folder in a bucket. To the store, a folder is only the start that its files' names share."""

    scheme: str
    bucket: str  # on Hugging Face, buckets/OWNER/NAME
    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str | Path) -> Address | None:
        """Returns None for a name that is not in a bucket."""
        if not is_in_bucket(name):
            return None
        scheme, _, rest = str(name).partition(":")
        parts, length = [part for part in rest.split("/") if part], 3 if scheme.lower() == "hf" else 1
        if len(parts) < length or not all(map(BUCKET_NAME.fullmatch, parts[:length])) or {".", ".."} & set(parts):
            # The address is not repeated, since people put keys into it.
            raise InputError(f"an address in a bucket has the form {FORMS}. Keys belong in the environment, not in it.")
        return cls(scheme.lower(), "/".join(parts[:length]), tuple(parts[length:]))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> Address:
        return replace(self, parts=(*self.parts, *filter(None, name.split("/"))))

    @property
    def path(self) -> str:
        """The address without its scheme."""
        return "/".join([self.bucket, *self.parts])

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Address:
        """The folder that it lies in. The bucket is its own parent."""
        return replace(self, parts=self.parts[:-1])
