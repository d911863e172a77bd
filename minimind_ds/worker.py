"""A second process for code that we do not trust to behave, such as a user's reward function.

There it may change folder, fork, set alarms, hang or crash, and the run can still save and stop.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from minimind_ds.errors import InputError, first_line
from minimind_ds.files import file_digest, json_digest

POLL_SECONDS = 0.1
EXIT_SECONDS = 2  # for an idle worker to tidy up, before it is killed
Result = TypeVar("Result")


class CallFailed(Exception):
    """The call gave no result. The message follows the function's name, as in "raised KeyError"."""


class CallRaised(CallFailed):
    """The message holds the text of the exception, which is for the user's eyes alone."""


class WorkerDied(CallFailed):
    """`status` is the process's exit status, or minus the signal that ended it."""

    def __init__(self, status: int) -> None:
        how = f"by {signal.strsignal(-status)}" if status < 0 else f"with status {status}"
        super().__init__(f"ended its process {how}")
        self.status = status


class Worker:
    """It starts at the first call, and anew after a call that was given up."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._end: Callable[[], object] = lambda: None
        self._loaded: set[Path] = set()

    def call(
        self, function: Callable[..., Result], *arguments: Any, while_waiting: Callable[[float], None] | None = None
    ) -> Result:
        """Run a module-level function of ours there. `while_waiting` gets the seconds so far, and may raise."""
        process, connection = self._running or self._start()
        began = time.monotonic()
        try:
            connection.send((function, arguments))
            while not connection.poll(POLL_SECONDS):
                if process.poll() is not None:  # its children may keep the connection open
                    raise EOFError
                if while_waiting:
                    while_waiting(time.monotonic() - began)
            result, problem = connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise WorkerDied(process.returncode) from None
        except BaseException:
            process.kill()
            self.close()
            raise
        if problem:
            raise problem
        return result

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def load(self, path: Path, while_waiting: Callable[[float], None] | None = None) -> None:
        """Import a user's file there, unless that has been done."""
        if path not in self._loaded:
            self.call(_load, path, while_waiting=while_waiting)
            self._loaded.add(path)

    def close(self) -> None:
        """End the process, and all that it has started."""
        self._loaded.clear()
        self._end()
        self._running = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        # `python -c` would search the current folder first, and run a stray asyncio.py that lies there.
        search_path = [*filter(None, sys.path), str(Path(__file__).parents[1])]
        program = (
            f"import sys; sys.path[:] = {search_path!r}; import {__name__} as worker; worker.serve({theirs.fileno()})"
        )
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches only us, and we can end its children with it
            )
        self._running = process, ours
        self._end = weakref.finalize(self, _end, process, ours)
        return self._running


def time_limit(seconds: float, besides: Callable[[float], None] = lambda waited: None) -> Callable[[float], None]:
    """A `while_waiting` that gives a call up."""

    def check(waited: float) -> None:
        besides(waited)
        if waited > seconds:
            raise CallFailed(f"timed out after {seconds:g} s")

    return check


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def serve(descriptor: int) -> None:
    """The worker's own loop."""
    end_with_parent(lambda: os.killpg(0, signal.SIGKILL))
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            reply: tuple[Any, CallFailed | None]
            try:
                reply = function(*arguments), None
            except CallFailed as failure:
                reply = None, CallFailed(str(failure))
            except BaseException as error:
                reply = None, CallRaised(f"raised {first_line(error)}{place_of(error)}")
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            connection.send(reply)


def end_with_parent(end: Callable[[], object]) -> None:
    """Call `end` once the process that started this one is gone. A worker must not outlive a run that was killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        end()

    threading.Thread(target=watch, daemon=True).start()


def place_of(error: BaseException) -> str:
    """The last line of the user's file that it passed through, which is what they can mend."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _loaded_files]
    return f" in {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


_loaded_files: set[str] = set()


@functools.cache
def user_module(path: Path) -> ModuleType:
    """Imports a user's file once. It runs in the worker."""
    _loaded_files.add(str(path))
    return import_file(path)


def import_file(path: Path) -> ModuleType:
    """Imports it as a real module, so that a process pool can pickle its functions and torch can compile them."""
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled from its text: cached bytecode would miss an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _load(path: Path) -> None:
    user_module(path)


def user_function(path: Path, name: str) -> Callable[..., Any]:
    """Returns the function of that name in a user's file. It runs in the worker."""
    function = getattr(user_module(path), name, None)
    if not callable(function):
        raise CallFailed(f"has no function {name}")
    return function


def awaited(value: Any) -> Any:
    """What a function returned or, if it is async, what it comes to."""
    return _event_loop().run_until_complete(value) if inspect.isawaitable(value) else value


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's client may be bound to the loop that it was first used in."""
    return asyncio.new_event_loop()


def file_and_function(flag: str, name: str) -> tuple[Path, str | None] | None:
    """Splits FILE.py or FILE.py:FUNCTION, and returns None for any other name."""
    file, _, function = (name, "", None) if name.endswith(".py") else name.rpartition(":")
    if not file.endswith(".py"):
        return None
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"{flag} {name}: there is no file {path}")
    return path, function


def digest_of_files(**names_by_flag: Iterable[str]) -> str:
    """Of the user's files among those names; empty if there are none."""
    found = [file_and_function(f"--{flag}", name) for flag, names in names_by_flag.items() for name in names]
    return json_digest([file_digest(one[0]) for one in found if one])[:16] if any(found) else ""
