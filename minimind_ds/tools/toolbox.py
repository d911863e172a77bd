"""The tools that --tools names. No call can end or hang the process that asks for it."""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from minimind_ds.data.read.documents import Message
from minimind_ds.errors import InputError, Paused, suggestion
from minimind_ds.tools.calculator import calculator
from minimind_ds.tools.calls import FORM, Call
from minimind_ds.tools.functions import (
    Result,
    Schema,
    result_of,
    result_of_user_function,
    schema_of,
    schemas_in,
)
from minimind_ds.worker import CallFailed, CallRaised, Worker, file_and_function, time_limit

CALCULATOR_NAMES = ("calculator", "calculate_math")  # the second is what MiniMind's agent records call it
DEFAULT_TIMEOUT = 10.0
MAX_WORKERS = 4
MAX_CALLS_A_TURN = 16


class Toolbox:
    """Users' functions run in worker processes, several at once if they are slow."""

    def __init__(
        self, names: Sequence[str], timeout: float | None = None, should_stop: Callable[[], object] = lambda: None
    ) -> None:
        self.schemas: list[Schema] = []
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._should_stop = should_stop
        self._is_closed = False
        self._files: dict[str, Path | None] = {}  # by a tool's name; None is the calculator
        self._threads = ThreadPoolExecutor(MAX_WORKERS)
        self._workers = [Worker() for _ in range(MAX_WORKERS)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # the one that was used last is the one that is warm
        for worker in reversed(self._workers):
            self._idle.put(worker)
        for name in names:
            self._add(name)
        if "calculator" in names:
            self._files = dict.fromkeys(CALCULATOR_NAMES) | self._files

    def _add(self, name: str) -> None:
        path: Path | None = None
        if found := file_and_function("--tools", name):
            path = found[0]
            try:
                schemas = self._workers[0].call(schemas_in, *found, while_waiting=self._check_stop)
            except CallFailed as failure:
                raise InputError(f"--tools {name}: {path} {failure}") from None
        elif name == "calculator":
            schemas = [schema_of(calculator, name)]
        else:
            raise InputError(
                f"--tools takes calculator or FILE.py[:FUNCTION], not {name}{suggestion(name, ['calculator'])}"
            )
        for schema in schemas:
            if (tool := schema["function"]["name"]) in self._files:
                raise InputError(f"--tools names two tools that are called {tool}")
            self._files[tool] = path
        self.schemas += schemas

    def submit(self, calls: Sequence[Call]) -> Future[list[Result]]:
        """A turn's calls, run one after the other."""
        if any(self._files.get(call.name) for call in calls):
            return self._threads.submit(self._results, calls)
        done: Future[list[Result]] = Future()
        done.set_result(self._results(calls))
        return done

    def close(self) -> None:
        """Calls that are under way are given up."""
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _results(self, calls: Sequence[Call]) -> list[Result]:
        too_many = Result.error(f"a turn may make at most {MAX_CALLS_A_TURN} calls")
        return [self._result(call) if number < MAX_CALLS_A_TURN else too_many for number, call in enumerate(calls)]

    def _result(self, call: Call) -> Result:
        if call.arguments is None:
            return Result.error(FORM)
        if call.name not in self._files:
            return Result.error(f"there is no tool called {call.name}")
        path = self._files[call.name]
        if path is None:
            return result_of(calculator, call.arguments)
        worker = self._idle.get()
        try:
            worker.load(path, self._check_stop)  # the time that its imports take is not the call's
            limit = time_limit(self._timeout, self._check_stop)
            return worker.call(result_of_user_function, path, call.name, call.arguments, while_waiting=limit)
        except CallRaised:  # in loading its file again, or by sys.exit
            return Result.error(f"{call.name} failed")
        except CallFailed as failure:
            return Result.error(f"{call.name} {failure}")
        finally:
            self._idle.put(worker)

    def _check_stop(self, seconds: float) -> None:
        if self._is_closed or self._should_stop():
            raise Paused("stopped while a tool was running. The same command goes on.")


def result_messages(calls: Sequence[Call], results: Sequence[Result]) -> list[Message]:
    """Returns one for each call."""
    return [
        {"role": "tool", "name": call.name, "content": result.text} for call, result in zip(calls, results, strict=True)
    ]
