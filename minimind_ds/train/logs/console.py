"""What the user sees while a run lasts. A terminal that has gone away never stops it."""

from __future__ import annotations

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minimind_ds.terminal import masked, printable

PLAIN_LINE_SECONDS = 10
# True of every run, by design.
EXPECTED_WARNINGS = ("untested optimizer",)


class Console:
    """The screen. Only one rank `speaks`."""

    def __init__(self, speaks: bool = True) -> None:
        self.speaks = speaks
        self._early_warnings: list[str] = []
        self._on_warning: Callable[[str], None] = self._early_warnings.append
        self._bar: tqdm | None = None
        self._last_line = -float(PLAIN_LINE_SECONDS)

    def say(self, message: str, to_errors: bool = False) -> None:
        """Print a line above the progress bar."""
        if self.speaks:
            stream = sys.stderr if to_errors else sys.stdout
            with suppress(OSError, ValueError):
                encoding = stream.encoding or "utf-8"
                tqdm.write(printable(message).encode(encoding, "replace").decode(encoding), stream)
                stream.flush()

    def warn(self, message: str) -> None:
        """Print a warning, and pass it on."""
        message = masked(message)
        self.say(f"warning: {message}", to_errors=True)
        self._on_warning(message)

    def pass_warnings_to(self, listener: Callable[[str], None]) -> None:
        """The listener gets the warnings so far, and all later ones."""
        for message in self._early_warnings:
            listener(message)
        self._on_warning = listener

    def progress(self, step: int, total: int, metrics: str, notable: bool) -> None:
        """A bar on a terminal. Elsewhere a line now and then, and whenever it is `notable`."""
        if not self.speaks:
            return
        if self._bar is not None or sys.stdout.isatty():
            with suppress(OSError, ValueError):
                if self._bar is None:
                    layout = "{percentage:3.0f}%|{bar}| {n}/{total} {desc}"
                    self._bar = tqdm(total=total, initial=step, bar_format=layout, file=sys.stdout, dynamic_ncols=True)
                self._bar.total = total
                self._bar.set_description_str(metrics, refresh=False)
                self._bar.update(step - self._bar.n)
        elif notable or time.monotonic() - self._last_line >= PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"step {step}/{total}  {metrics}")

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError, ValueError):
                self._bar.close()
            self._bar = None


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, where it matters, and not with a traceback for each line."""


class _WarningRelay(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # The guards report an overflow themselves, with its documents.
        if not any(expected in message for expected in (*EXPECTED_WARNINGS, "OVERFLOW!")):
            self.console.warn(f"DeepSpeed: {message}")


@contextmanager
def deepspeed_log(path: Path, console: Console) -> Iterator[None]:
    """Send DeepSpeed's chatter to a file, and its warnings to the user too."""
    from deepspeed.utils import logger

    handlers: list[logging.Handler] = [_WarningRelay(console)]
    with suppress(OSError):  # other nodes need not be able to write the run folder
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(_QuietFileHandler(path, encoding="utf-8"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    earlier = logger.handlers, logger.level, warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        # That DeepSpeed calls something which torch will retire is nothing a user can act on.
        if issubclass(category, FutureWarning | DeprecationWarning):
            logger.info(f"{category.__name__}: {message}")
        else:
            earlier[2](message, category, *place)

    warnings.showwarning = show  # type: ignore[assignment]
    logger.handlers = handlers
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, warnings.showwarning = earlier[0], earlier[2]
        logger.setLevel(earlier[1])
        for handler in handlers:
            with suppress(OSError):
                handler.close()
