"""A server as the model: a mock on loopback that fails in every way. tests/export/test_serve.py has a real one."""

import contextlib
import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import write_jsonl

from minimind_ds.cli.main import dispatch
from minimind_ds.errors import InputError, RunError
from minimind_ds.runtime.launch_env import free_port

pytest.importorskip("openai")
KEY = "key-that-stays-secret"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked, last = request["messages"][0]["content"], request["messages"][-1]
        server.requests.append(request)
        server.tries[asked] += 1
        status, message = 200, {"content": "It is 4.", "reasoning_content": "Two and two."}
        complaint, reason = self.headers["Authorization"], {"cut": "length", "filtered": "content_filter"}.get(asked)
        if self.headers["Authorization"] != f"Bearer {KEY}":
            status = 401
        elif asked == "together":
            server.barrier.wait(20)
        elif asked.startswith("too long"):
            status = 400
        elif asked.startswith("newer") and "max_tokens" in request:
            status, complaint = 400, "Use 'max_completion_tokens' instead."
        elif asked == "thinks":
            message["content"] = ""
        elif asked == "parts":
            message = {"content": [{"type": "text", "text": "It is "}, {"type": "text", "text": "4."}]}
        elif asked == "broken":
            call = {"id": "c1", "type": "function", "function": {"name": "calculator", "arguments": "{bad"}}
            message = {"tool_calls": [call]} if len(request["messages"]) == 1 else message
        elif asked == "call":
            call = {
                "id": "c1",
                "type": "function",
                "function": {"name": "calculator", "arguments": '{"expression": "2+2"}'},
            }
            message = {"content": f"It is {last['content']}."} if last.get("tool_call_id") else {"tool_calls": [call]}
        elif server.tries[asked] <= 2 or (asked.endswith("always") and not server.is_mended):
            status = int(asked[:3]) if asked[0].isdigit() else 200
            message = {"content": ""} if asked.startswith("empty") else message
            time.sleep(3 * (asked == "slow" and server.tries[asked] == 1))
        choice = {"message": {"role": "assistant", **message}, "finish_reason": reason or "stop"}
        body = {"choices": [choice], "usage": {"completion_tokens": 5}}
        if status != 200:
            body = {"error": {"message": complaint}}
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.tries, mock.is_mended, mock.barrier = [], Counter(), False, threading.Barrier(4)
        mock.words = [f"http://127.0.0.1:{mock.server_port}/v1", "--api-model", "teacher"]
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield mock
        mock.shutdown()


def prompts(folder, *texts):
    return ["--data", str(write_jsonl(folder / "prompts.jsonl", [{"prompt": text, "answer": 4} for text in texts]))]


def test_failures_are_retried_named_and_tried_again_by_the_next_run(server, tmp_path, capsys):
    asked = ["429", "500 always", "500", "slow", "empty always", "empty", "cut"]
    out = tmp_path / "out.jsonl"
    command = ["generate", *server.words, *prompts(tmp_path, *asked), "--out", str(out), "--request-timeout", "1.5"]
    assert dispatch(command) == 1
    warnings = capsys.readouterr().err
    assert (
        "prompts.jsonl, line 2): InternalServerError" in warnings
        and "line 5): the server's reply was empty" in warnings
    )
    assert "2 prompts got no reply" in warnings and KEY not in warnings
    assert [json.loads(line)["prompt_index"] for line in out.read_text().splitlines()] == [0, 2, 3, 5, 6]

    server.is_mended, server.requests = True, []
    assert dispatch(command) == 0
    assert sorted(request["messages"][0]["content"] for request in server.requests) == ["500 always", "empty always"]
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert [line["messages"][0]["content"] for line in lines] == asked
    assert lines[0]["messages"][1] == {"role": "assistant", "content": "It is 4.", "reasoning_content": "Two and two."}
    assert [line.get("cut", False) for line in lines] == [False] * 6 + [True]
    assert not [path for path in tmp_path.iterdir() if KEY in path.read_text()]


@pytest.mark.parametrize(("bad", "runs"), [("too long {}", 2), ("500 {} always", 2)])
def test_prompts_that_always_fail_do_not_block_the_rest(server, tmp_path, monkeypatch, bad, runs):
    monkeypatch.setattr("minimind_ds.evaluation.answerer.MAX_FAILURES_IN_A_ROW", 3)
    out = tmp_path / "out.jsonl"
    command = ["generate", *server.words, *prompts(tmp_path, *map(bad.format, range(4)), "good"), "--out", str(out)]
    for _ in range(runs - 1):
        with pytest.raises(RunError, match="3 prompts in a row"):
            dispatch(command)
    assert dispatch(command) == 1
    assert json.loads(out.read_text())["prompt_index"] == 4


def test_a_broken_call_and_a_reply_in_parts_are_saved_as_text(server, tmp_path, cli):
    out = tmp_path / "out.jsonl"
    cli("generate", *server.words, *prompts(tmp_path, "broken", "parts"), "--tools", "calculator", "--out", out)
    broken, parts = (json.loads(line)["messages"] for line in out.read_text().splitlines())
    assert "{bad" in broken[1]["content"] and "error" in broken[2]["content"]
    assert parts[1]["content"] == "It is 4."
    assert not [message for request in server.requests for message in request["messages"] if "tool_calls" in message]


def test_requests_go_together_and_tools_run_here(server, tmp_path, cli):
    flags = ["--reward", "answer", "think", "--tools", "calculator", "--no-thinking", "--json"]
    figures = cli("eval", *server.words, *prompts(tmp_path, *["together"] * 4, "call"), *flags)
    assert figures["rewards"] == {"answer": 1, "think": 0.8}
    assert (figures["tool_calls"], figures["reply_tokens"]) == (0.2, 6)
    request = server.requests[0]
    assert (request["temperature"], request["chat_template_kwargs"]["enable_thinking"]) == (0, False)
    assert "top_k" not in request
    assert "[result] 4\nIt is 4." in cli("generate", *server.words, "--prompt", "call", "--tools", "calculator")


def test_what_every_prompt_would_meet_ends_the_command(server, tmp_path, cli, monkeypatch):
    words = [*prompts(tmp_path, "a"), "--reward", "answer"]
    monkeypatch.setattr("minimind_ds.generation.remote.RETRIES", 0)
    with pytest.raises(InputError, match="cannot reach"):
        cli("eval", f"http://127.0.0.1:{free_port()}/v1", "--api-model", "a", *words)
    with pytest.raises(InputError, match="cannot use the address"):
        cli("eval", "http://127.0.0.1:80a/v1", "--api-model", "a", *words)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong-key")
    with pytest.raises(InputError, match="refuses the key in OPENAI_API_KEY") as refusal:
        cli("eval", *server.words, *words)
    assert "wrong-key" not in str(refusal.value)


def test_the_request_has_what_flags_ask_for_and_lacks_what_they_remove(server, tmp_path, cli):
    extra = '{"thinking": {"type": "disabled"}, "temperature": null, "top_p": null}'
    cli("generate", *server.words, "--prompt", "parts", "--top-k", 0, "--api-extra", extra)
    (request,) = server.requests
    assert (request["thinking"], request["top_k"], request["max_tokens"]) == ({"type": "disabled"}, 0, 256)
    assert not request.keys() & {"temperature", "top_p"}
    with pytest.raises(InputError, match=r"--api-extra .*write a JSON object"):
        cli("generate", *server.words, "--api-extra", "[1]")


def test_a_server_that_wants_the_newer_name_of_the_limit_gets_it(server, tmp_path, cli):
    words = [*prompts(tmp_path, "newer 1", "newer 2"), "--concurrency", 1, "--out", tmp_path / "out.jsonl"]
    cli("generate", *server.words, *words)
    assert [request.get("max_completion_tokens") for request in server.requests] == [None, 256, 256]


def test_a_reply_that_was_filtered_or_only_thinks_is_not_whole(server, tmp_path, capsys):
    words = [
        *prompts(tmp_path, "filtered", "thinks", "parts"),
        "--reward",
        "answer",
        "--out",
        str(tmp_path / "a.jsonl"),
    ]
    assert dispatch(["generate", *server.words, *words]) == 0
    lines = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert [(line.get("cut"), line["reward"]) for line in lines] == [(True, 0), (True, 0), (None, 1)]
    warnings = capsys.readouterr().err
    assert "'content_filter'" in warnings and "only reasoning" in warnings


@pytest.mark.parametrize(
    ("status", "message"), [(402, "asks for payment"), (403, "3 prompts in a"), (422, "3 prompts in a")]
)
def test_a_server_that_refuses_every_prompt_is_not_sent_them_all(server, tmp_path, cli, monkeypatch, status, message):
    monkeypatch.setattr("minimind_ds.evaluation.answerer.MAX_FAILURES_IN_A_ROW", 3)
    words = [*prompts(tmp_path, *(f"{status} {number} always" for number in range(100))), "--concurrency", 1]
    with pytest.raises(RunError, match=message):
        cli("generate", *server.words, *words, "--out", tmp_path / "out.jsonl")
    assert len(server.requests) <= 16


def test_a_key_is_neither_sent_in_the_clear_nor_shown(server, cli, monkeypatch):
    monkeypatch.setattr("minimind_ds.generation.remote.RemoteBackend.episodes", None)  # nothing may be sent
    with pytest.raises(InputError, match="unencrypted"):
        cli("generate", "http://teacher.invalid/v1", "--api-model", "a", "--prompt", "a")
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nx")
    with pytest.raises(InputError, match="holds a space, a line break") as refusal:
        cli("generate", *server.words, "--prompt", "a")
    assert KEY not in str(refusal.value)
