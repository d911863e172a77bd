"""Run episodes on an OpenAI-compatible server. Needs no torch."""

from __future__ import annotations

import functools
import ipaddress
import json
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minimind_ds.config.replies import ReplySettings, Sampling
from minimind_ds.data.read.documents import Message
from minimind_ds.data.tokenize.chat import THINKING_SWITCHES
from minimind_ds.errors import InputError, RunError, first_line, missing_extra
from minimind_ds.generation.episode import DEFAULT_MAX_TURNS, Episode, Request
from minimind_ds.tools.calls import Call
from minimind_ds.tools.toolbox import Toolbox

RETRIES = 3  # of a request that fails or times out, and of an empty reply
KEY_VARIABLE = "OPENAI_API_KEY"
COMPLETE = ("stop", "tool_calls", "function_call")  # any other finish reason, such as a filter's, left something out
NO_BALANCE = 402


class _NoReply(Exception):
    """The server gave none."""

    def __init__(self, reason: str, is_refused: bool = True) -> None:
        super().__init__(reason)
        self.is_refused = is_refused


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class RemoteBackend:
    """Of the `settings` it takes those of the requests."""

    address: str
    settings: ReplySettings
    sampling: Sampling
    toolbox: Toolbox | None = None
    max_turns: int = DEFAULT_MAX_TURNS
    warn: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        try:
            import openai
        except ImportError:
            raise missing_extra("openai", "a server as the model") from None
        self._openai = openai
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError(f"{KEY_VARIABLE} holds a space, a line break or a foreign character. Copy the key again.")
        try:
            self._client: Any = openai.OpenAI(
                base_url=self.address, api_key=key or "none", timeout=self.settings.request_timeout, max_retries=RETRIES
            )
        except Exception as error:  # its HTTP library's own kind, which differs between versions
            raise InputError(f"cannot use the address {self.address} ({first_line(error)})") from None
        if key and self._client.base_url.scheme == "http" and not _is_loopback(self._client.base_url.host):
            raise InputError(
                f"the key in {KEY_VARIABLE} would travel to {self.address} unencrypted. Use https or an SSH tunnel "
                f"or, if that server needs no key, unset {KEY_VARIABLE}."
            )
        self._has_answered = False
        self._limit_field = "max_tokens"
        self._warn_once = functools.cache(self.warn)

    def episodes(self, requests: Sequence[Request]) -> Iterator[tuple[int, Episode]]:
        """Each as it ends, with the place of its request."""
        asked: queue.SimpleQueue[tuple[int, Request]] = queue.SimpleQueue()
        ended: queue.SimpleQueue[tuple[int, Episode | BaseException]] = queue.SimpleQueue()
        for numbered in enumerate(requests):
            asked.put(numbered)
        is_abandoned = threading.Event()

        def work() -> None:
            while not is_abandoned.is_set():
                try:
                    place, request = asked.get_nowait()
                except queue.Empty:
                    return
                try:
                    ended.put((place, self._episode(request)))
                except BaseException as error:
                    ended.put((place, error))

        # Daemons, where a pool's threads would keep Ctrl-C waiting for their requests.
        for _ in range(min(self.settings.concurrency, len(requests))):
            threading.Thread(target=work, daemon=True).start()
        try:
            for _ in requests:
                place, outcome = ended.get()
                if isinstance(outcome, BaseException):
                    raise outcome
                yield place, outcome
        finally:
            is_abandoned.set()

    def _episode(self, request: Request) -> Episode:
        episode, sent = Episode(), _as_sent(request.conversation.messages)
        while True:
            try:
                response = self._completion(sent, request, self.sampling.max_new_tokens - episode.reply_tokens)
            except _NoReply as failure:
                return Episode(failure=str(failure), is_refused=failure.is_refused)
            reply, finish_reason = response.choices[0].message, response.choices[0].finish_reason
            calls = [Call.of(call.function.name, call.function.arguments) for call in reply.tool_calls or []]
            episode.messages.append(_as_saved(reply, calls))
            episode.reply_tokens += (response.usage and response.usage.completion_tokens) or 0
            episode.is_cut = finish_reason not in COMPLETE or episode.has_only_reasoning
            if episode.has_only_reasoning:
                self._warn_once(
                    "a reply holds only reasoning, and counts as cut off. Raise --max-new-tokens, or turn thinking off "
                    "in this server's own way with --api-extra."
                )
            elif episode.is_cut and finish_reason != "length":
                self._warn_once(f"the server ended a reply for the reason {finish_reason!r}, so it counts as cut off")
            if episode.is_cut or not calls or self.toolbox is None:
                return episode
            if episode.turns >= self.max_turns or episode.reply_tokens >= self.sampling.max_new_tokens:
                episode.is_cut = True
                return episode
            results = self.toolbox.submit(calls).result()
            episode.add_results(calls, results)
            sent = _as_sent(request.conversation.messages + episode.messages)

    def _completion(self, messages: list[Message], request: Request, max_tokens: int) -> Any:
        for attempt in range(1 + RETRIES):
            try:
                response = self._ask(messages, self._fields(request, attempt), max_tokens)
            except (self._openai.OpenAIError, ValueError) as error:
                raise self._explained(error) from None
            self._has_answered = True
            reply = response.choices[0].message if getattr(response, "choices", None) else None
            if reply and isinstance(reply.content, list):  # in parts, as some servers give it
                reply.content = "".join(part.get("text", "") for part in reply.content)
            if reply and ((reply.content or "").strip() or reply.tool_calls or _reasoning(reply)):
                return response
        raise _NoReply("the server's reply was empty", is_refused=False)

    def _ask(self, messages: list[Message], fields: dict[str, Any], max_tokens: int) -> Any:
        limit_field = self._limit_field
        body = fields | {limit_field: max_tokens} | self.settings.api_fields
        body = {name: value for name, value in body.items() if value is not None}
        try:
            return self._client.chat.completions.create(
                model=self.settings.api_model, messages=messages, extra_body=body
            )
        except self._openai.BadRequestError as error:
            # OpenAI's reasoning models take only the newer name, which many other servers ignore without a word.
            if "max_completion_tokens" not in str(error.body) or limit_field != "max_tokens":
                raise
        self._limit_field = "max_completion_tokens"
        return self._ask(messages, fields, max_tokens)

    def _fields(self, request: Request, attempt: int) -> dict[str, Any]:
        """Those outside OpenAI's API are sent only if a flag asks for them, since some servers refuse them."""
        sampling, settings = self.sampling, self.settings
        options: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": settings.top_k,
        }
        if sampling.repetition_penalty != 1:  # vLLM's name, and llama.cpp's
            options |= dict.fromkeys(("repetition_penalty", "repeat_penalty"), sampling.repetition_penalty)
        if settings.thinking is not None:
            options["chat_template_kwargs"] = dict.fromkeys(THINKING_SWITCHES, settings.thinking)
        if request.seed is not None:  # the same seed would give the same empty reply again
            options["seed"] = (request.seed + attempt) % 2**31
        if tools := request.conversation.tools:
            options["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
            ]
        return options

    def _explained(self, error: Exception) -> Exception:
        """What every prompt would meet ends the command at once."""
        openai, words = self._openai, first_line(error)
        if getattr(error, "status_code", None) == NO_BALANCE:
            return RunError(f"{self.address} asks for payment ({words}). The same command goes on once that is made.")
        if isinstance(error, openai.AuthenticationError):
            return InputError(f"{self.address} refuses the key in {KEY_VARIABLE} ({words})")
        if isinstance(error, openai.NotFoundError) and not self._has_answered:
            return InputError(f"{self.address} has no such path or model ({words}). Check --api-model, and the /v1.")
        is_unreachable = isinstance(error, openai.APIConnectionError) and not isinstance(error, openai.APITimeoutError)
        if is_unreachable and not self._has_answered:
            return InputError(f"cannot reach {self.address} ({first_line(error.__cause__ or error)})")
        return _NoReply(words)


def _reasoning(reply: Any) -> str:
    """Servers differ in what they call it."""
    return str(getattr(reply, "reasoning_content", None) or getattr(reply, "reasoning", None) or "")


def _as_saved(reply: Any, calls: Sequence[Call]) -> Message:
    """A broken call stays in the text, as it does for a local model. A server would refuse it among the calls."""
    text = reply.content or ""
    for call, sent in zip(calls, reply.tool_calls or [], strict=True):
        if call.arguments is None:
            text += f'<tool_call>{{"name": "{sent.function.name}", "arguments": {sent.function.arguments}}}</tool_call>'
    message: Message = {"role": "assistant", "content": text.encode(errors="replace").decode()}
    if reasoning := _reasoning(reply):
        message["reasoning_content"] = reasoning.encode(errors="replace").decode()
    if sound := [call.as_saved() for call in calls if call.arguments is not None]:
        message["tool_calls"] = sound
    return message


def _as_sent(messages: list[Message]) -> list[Message]:
    """OpenAI's form, in which a call has an id that its result repeats, and its arguments are a string."""
    sent: list[Message] = []
    open_ids: list[str] = []
    for place, message in enumerate(map(dict, messages)):
        if calls := message.get("tool_calls"):
            open_ids = [f"call_{place}_{number}" for number in range(len(calls))]
            message["tool_calls"] = [
                call | {"id": name, "function": call["function"] | {"arguments": _text(call["function"]["arguments"])}}
                for name, call in zip(open_ids, calls, strict=True)
            ]
        elif message["role"] == "tool" and message.get("name") == Call().name:  # a broken call has no id to answer
            message = {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        elif message["role"] == "tool" and open_ids:
            message["tool_call_id"] = open_ids.pop(0)
        sent.append(message)
    return sent


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
