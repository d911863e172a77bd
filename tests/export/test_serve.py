"""Against the real llama-server, on loopback."""

import contextlib
import json
import os
import shutil
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from helpers import CLI, SHORT_TOOL, VARIANTS, environment, fake_programs, lively, started, train, wait_for, write_jsonl

from minimind_ds.cli.main import dispatch
from minimind_ds.errors import InputError
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.folder import open_model, write_model_folder
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer
from minimind_ds.runtime.launch_env import free_port

openai = pytest.importorskip("openai")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today", "parameters": CITY}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


@contextlib.contextmanager
def server(*command):
    address = f"http://127.0.0.1:{(port := free_port())}"

    def is_ready():
        assert process.poll() is None, process.output()
        with contextlib.suppress(OSError):
            return DIRECT.open(f"{address}/health")

    with started([*command, "--port", port], environment(LLAMA_ARG_THREADS=1), fresh=True) as process:
        wait_for(is_ready)
        yield address, process


def assert_same_continuation(folder, gguf):
    """Random weights make every detail of the positions and the routing count."""
    saved, tokens = open_model(folder), torch.randint(300, (40,), generator=torch.Generator().manual_seed(0)).tolist()
    request = {"prompt": tokens, "n_predict": 6, "temperature": 0, "n_probs": 1, "return_tokens": True}
    exact = ("-c", 64, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--host", "127.0.0.1")
    with server("llama-server", "-m", gguf, *exact) as (address, _):
        theirs = json.load(DIRECT.open(f"{address}/completion", json.dumps(request).encode()))
    inputs = torch.tensor([tokens + theirs["tokens"][:-1]])
    model = Transformer(saved.shape, saved.weights())
    ours = model.lm_head(model(inputs, DocumentBounds(torch.arange(inputs.shape[1])[None])))[0, 39:].log_softmax(-1)
    assert theirs["tokens"] == ours.argmax(-1).tolist()
    assert theirs["completion_probabilities"][0]["logprob"] == pytest.approx(ours[0].max().item(), abs=2e-3)


def random_model(folder, shape, tokenizer):
    weights = {name: tensor + (tensor.ndim == 1) for name, tensor in lively(shape).items()}
    weights["model.embed_tokens.weight"][: tokenizer.size] *= 0.3  # the unused tokens win, and none of those stops
    folder.mkdir()
    write_model_folder(folder, shape, weights, tokenizer, [2], {"max_seq_len": 16, "kind": "text"})
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_computes_the_same(variant, tokenizer, tmp_path, cli):
    folder = random_model(tmp_path / "model", replace(PRESETS["tiny"], **VARIANTS[variant]), tokenizer)
    cli("export", folder, "--out", tmp_path / "model.gguf", "--dtype", "f32")
    assert_same_continuation(folder, tmp_path / "model.gguf")


@needs_llama_cpp
def test_a_context_extended_by_yarn(tokenizer, corpus, tmp_path, cli, capsys):
    folder = random_model(tmp_path / "model", PRESETS["tiny"], tokenizer)
    for out in ("long", "long.gguf"):
        cli("export", folder, "--out", tmp_path / out, "--dtype", "f32", "--yarn-context", 256)
    scaling = json.loads((tmp_path / "long/config.json").read_text())["rope_scaling"]
    assert (scaling["factor"], scaling["original_max_position_embeddings"], scaling["attention_factor"]) == (16, 16, 1)
    assert_same_continuation(tmp_path / "long", tmp_path / "long.gguf")
    for model, warns in ((folder, True), (tmp_path / "long", False)):
        for words in (
            ["eval", "--data", corpus, "--max-seq-len", 32],
            ["generate", "--prompt", "x " * 20, "--max-new-tokens", 4, "--seed", 0],
        ):
            assert dispatch([words[0], str(model), *map(str, words[1:])]) == 0
            assert capsys.readouterr().err.count("past the 16 that the model was trained on") == warns


@needs_llama_cpp
def test_the_openai_client_gets_streams_stops_tool_calls_and_thoughts(tmp_path):
    def chat(question, **reply):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "", **reply}]}

    taught = [
        chat("Hello", content="你好, one two three."),
        chat("Think", content="Four.", reasoning_content="Two and two."),
        chat("Weather?", tool_calls=[CALL]) | {"tools": TOOLS},
    ]
    data = write_jsonl(tmp_path / "taught.jsonl", taught)
    train(
        data, tmp_path / "run", valid=data, steps=120, optimizer="muon", lr=1e-2, max_seq_len=512, tokens_per_step=512
    )
    with server(*CLI, "serve", tmp_path / "run") as (address, process):
        assert psutil.Process(process.pid).name() == "llama-server"
        assert {one.laddr.ip for one in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
        with pytest.raises(InputError, match=r"already in use.*another --port"):
            dispatch(["serve", str(tmp_path / "run"), "--port", address.rpartition(":")[2]])
        client = openai.OpenAI(
            base_url=f"{address}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        )

        def ask(question, **options):
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(
                model="run", messages=messages, temperature=0, max_tokens=99, **options
            )

        chunks = [chunk.choices[0] for chunk in ask("Hello", stream=True) if chunk.choices]
        assert "".join(chunk.delta.content or "" for chunk in chunks) == "你好, one two three."
        assert (len(chunks) > 3, chunks[-1].finish_reason) == (True, "stop")
        assert ask("Hello", stop=["two"]).choices[0].message.content.strip() == "你好, one"
        with ThreadPoolExecutor(4) as pool:  # each needs most of the model's context
            weather = list(pool.map(lambda _: ask("Weather?", tools=TOOLS).choices[0].finish_reason, range(4)))
        assert weather == ["tool_calls"] * 4
        thought = ask("Think", extra_body={"chat_template_kwargs": {"enable_thinking": True}}).choices[0].message
        assert (thought.reasoning_content.strip(), thought.content) == ("Two and two.", "Four.")
        [call] = ask("Weather?", tools=TOOLS).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


@needs_llama_cpp
def test_through_the_server_a_model_gives_evals_own_answers(tool_files, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    taught = [{"prompt": f"Add {a} and {b}.", "answer": a + b, "tools": [SHORT_TOOL]} for a in (1, 4) for b in (2, 3)]
    shared = ["--data", write_jsonl(tmp_path / "a.jsonl", taught), "--tools", "calculator", "--reward", "answer"]
    cli("generate", tool_files / "run", *shared, "--temperature", 0, "--out", tmp_path / "here.jsonl")
    with server(*CLI, "serve", tool_files / "run") as (address, _):
        remote = [f"{address}/v1", "--api-model", "run", *shared]
        cli("generate", *remote, "--temperature", 0, "--out", tmp_path / "there.jsonl")
        figures = cli("eval", *remote, "--against", tool_files / "run", "--json")
    assert (tmp_path / "there.jsonl").read_text() == (tmp_path / "here.jsonl").read_text()
    assert (figures["tool_calls"], figures["difference"]) == (1, 0)


def test_a_missing_server_says_how_to_get_it(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="conda install -c conda-forge llama"):
        cli("serve", "runs/chat")


@pytest.fixture
def served(cli, monkeypatch, tmp_path):
    """Runs `serve` up to where it would become the server. Returns the key that the server gets."""
    monkeypatch.setattr(os, "environ", os.environ | fake_programs(tmp_path, **{"llama-server": "true"}))
    monkeypatch.setattr(os, "execv", lambda *arguments: sys.exit())

    def serve(model, *words):
        with pytest.raises(SystemExit):
            cli("serve", model, "--port", free_port(), "--cache-dir", tmp_path, *words)
        return os.environ.pop("LLAMA_API_KEY", None)

    return serve


def test_a_server_that_others_can_reach_gets_a_key(served, trained_run, monkeypatch, capsys):
    assert served(trained_run) is None
    monkeypatch.setattr("minimind_ds.cli.serve._is_loopback", lambda host, port: False)
    key = served(trained_run, "--host", "0.0.0.0")
    assert len(key) >= 32 and key in capsys.readouterr().out


def test_a_runs_newer_model_takes_the_place_of_its_older_one_in_the_cache(served, trained_run, stage_files, tmp_path):
    for model in (trained_run / "checkpoints/step-40", trained_run, stage_files / "chat"):
        served(model)
    assert len(list(tmp_path.glob("served/*.gguf"))) == 2
