"""Peers of the `generation` suite: transformers' batched `generate`, and llama-server with parallel slots."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from minimind_ds.cli.main import dispatch
from minimind_ds.runtime.device import DTYPES
from minimind_ds.runtime.launch_env import free_port

BATCHES = (32, 64, 128)
SLOTS = 64
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def with_transformers(model: Any, task: Any, batch: int) -> int:
    """The prompts are sorted by length, so that little is padded."""
    prompts, stops, total = sorted(task.prompts, key=len), torch.tensor(task.stop_ids), 0
    options = {"do_sample": True, "temperature": task.sampling.temperature, "top_k": 0, "pad_token_id": 0}
    for first in range(0, len(prompts), batch):
        some = prompts[first : first + batch]
        width = len(some[-1])
        inputs = torch.tensor([[0] * (width - len(one)) + one for one in some], device=task.device)
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in some], device=task.device)
        new = model.generate(inputs, attention_mask=mask, max_new_tokens=task.sampling.max_new_tokens, **options)
        is_stop = torch.isin(new[:, width:].cpu(), stops)
        total += int((is_stop.cumsum(1) - is_stop.long() == 0).sum())
    return total


def with_server(address: str, task: Any, stop_share: float) -> int:
    """It takes no list of stop tokens, so each reply is given a length that is drawn as those would draw it."""
    lengths = np.random.default_rng(0).geometric(stop_share, len(task.prompts)).clip(max=task.sampling.max_new_tokens)

    def ask(prompt: list[int], length: int) -> int:
        options = {"n_predict": length, "ignore_eos": True, "cache_prompt": False, "samplers": ["temperature"]}
        request = {"prompt": prompt, "temperature": task.sampling.temperature, **options}
        with suppress(urllib.error.HTTPError):  # it refuses a reply that is no valid UTF-8, after writing all of it
            DIRECT.open(f"{address}/completion", json.dumps(request).encode()).read()
        return length

    with ThreadPoolExecutor(SLOTS) as pool:
        return sum(pool.map(ask, task.prompts, lengths.tolist()))


def started_server(task: Any, cleanup: ExitStack) -> str:
    file, port = task.model_folder.with_suffix(".gguf"), free_port()
    with redirect_stdout(None):
        dispatch(
            [
                "export",
                str(task.model_folder),
                "--out",
                str(file),
                "--dtype",
                "f32" if task.precision == "fp32" else "f16",
            ]
        )
    options = f"--host 127.0.0.1 --port {port} --parallel {SLOTS} --ctx-size {SLOTS * 256} --kv-unified --poll 0"
    server = subprocess.Popen(
        ["llama-server", "-m", file, *options.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    cleanup.callback(server.wait)
    cleanup.callback(server.kill)
    while server.poll() is None:
        with suppress(OSError):
            DIRECT.open(f"http://127.0.0.1:{port}/health")
            return f"http://127.0.0.1:{port}"
        time.sleep(0.2)
    raise RuntimeError(f"llama-server ended with status {server.returncode}")


def contenders(task: Any, cleanup: ExitStack) -> Iterator[tuple[str, Callable[[], int]]]:
    model = AutoModelForCausalLM.from_pretrained(task.model_folder, dtype=DTYPES[task.precision]).to(task.device)
    for batch in BATCHES:
        yield f"transformers, batch {batch}", partial(with_transformers, model, task, batch)
    if shutil.which("llama-server"):
        stop_share = len(task.stop_ids) / model.config.vocab_size
        yield f"llama-server, {SLOTS} slots", partial(with_server, started_server(task, cleanup), task, stop_share)
