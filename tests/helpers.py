"""What many tests share: small corpora, quick runs, and real processes."""

import contextlib
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import forked
import psutil
import torch
from filelock import FileLock
from safetensors.torch import load_file

from minimind_ds import TrainSettings
from minimind_ds.cli.main import without_launcher_flags
from minimind_ds.cli.parsing import parse
from minimind_ds.data.store.cache import Cache
from minimind_ds.model.shape import GRANITE_MOE, Experts, RopeScaling
from minimind_ds.model.transformer import tensor_shapes
from minimind_ds.run_files import read_lines
from minimind_ds.runs.merge import Invocation, merge, records_of
from minimind_ds.runs.spec import specify_run
from minimind_ds.runtime.cluster import Cluster, join
from minimind_ds.runtime.launch_env import child_environment, free_port
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.checkpoint.folders import Checkpoints
from minimind_ds.train.run import Run

ROOT = Path(__file__).parent.parent
SCRIPT = str(ROOT / "launch/train.py")
CLI = [sys.executable, "-m", "minimind_ds"]
DEEPSPEED = [sys.executable, "-m", "deepspeed.launcher.runner"]
PHRASE = "the model reads a row of tokens and learns what comes next 模型 学习 下一个 词 ， 。 def return x + 1"
WORDS = PHRASE.split()
# Changes to the `tiny` shape.
VARIANTS = {
    "qwen2": {"architecture": "qwen2"},
    "linear": {"rope_theta": 1e3, "rope_scaling": RopeScaling("linear", 4.0)},
    "llama3": {"rope_theta": 1e3, "rope_scaling": RopeScaling("llama3", 8.0, 64)},
    "yarn": {
        "architecture": "qwen2",
        "rope_theta": 1e3,
        "rope_scaling": RopeScaling("yarn", 4.0, 64, attention_factor=1.3),
    },
    "top 1": {"architecture": "qwen3_moe", "experts": Experts(4, 1)},
    "top 2 and shared": {"architecture": GRANITE_MOE, "experts": Experts(4, 2, 96)},
}
SHORT_TOOL = {"type": "function", "function": {"name": "calculate_math", "description": "Add", "parameters": {}}}
QUICK = {"model": "tiny", "max_seq_len": 32, "compile": False, "precision": "fp32", "report_to": ["none"]}
# No test may depend on what a model happens to learn. `TEST_SEED=1 make test` tries that with other weights and orders.
SEED = int(os.environ.get("TEST_SEED", 0))
QUICK |= {"seed": SEED} if SEED else {}


def built_once(tmp_path_factory, name, build):
    """A folder that `build` has filled. The workers of a parallel run share it."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / name
    with FileLock(f"{folder}.lock"):
        if not Path(f"{folder}.ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            Path(f"{folder}.ready").touch()
    return folder


def sentences(count, seed=0, longest=60):
    rng = random.Random(seed)
    starts = [rng.randrange(len(WORDS)) for _ in range(count)]
    return [" ".join(WORDS[(start + i) % len(WORDS)] for i in range(rng.randint(1, longest))) for start in starts]


def write_jsonl(path, records):
    lines = (json.dumps({"text": r} if isinstance(r, str) else r, ensure_ascii=False) + "\n" for r in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def conversations(count, seed=0):
    said = iter(sentences(4 * count, seed, longest=6))
    roles = ["user", "assistant"] * 2
    return [{"messages": [{"role": r, "content": next(said)} for r in roles[: 2 + i % 2 * 2]]} for i in range(count)]


def pairs(count, seed=0):
    """The chosen reply counts upwards, and the rejected one is other words."""
    said = iter(sentences(2 * count, seed, longest=5))
    return [{"prompt": next(said), "chosen": "return x + 1", "rejected": "no " + next(said)} for _ in range(count)]


def with_calculator(a, b):
    call = {"type": "function", "function": {"name": "calculate_math", "arguments": {"expression": f"{a}+{b}"}}}
    return [
        {"role": "user", "content": f"Add {a} and {b}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a + b)},
        {"role": "assistant", "content": f"It is {a + b}."},
    ]


def lively(shape):
    """Weights large enough for every part of the model to matter."""
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(size, generator=generator) / 3 for name, size in tensor_shapes(shape).items()}


def ds_json(path, stage=2, **values):
    zero = {"stage": stage, **values.pop("zero", {})}
    path.write_text(json.dumps({"zero_optimization": zero, **values}))
    return str(path)


def settings(data, out, **changes):
    return TrainSettings(**{**QUICK, "data": data, "out": out, **changes})


def train(data, out, objective=None, **changes):
    """As `run_training`, less the second that the report's charts take."""
    with StopRequest(changes.get("time_limit")) as stop, join(stop) as cluster:
        return Run(Invocation.of(settings(data, out, **changes)), cluster, stop, objective).execute()


def resolved(data, out, objective=None, **changes):
    """What `train` would decide, or refuse, with no engine and no step. It writes nothing into `out`."""
    call = Invocation.of(settings(data, out, **changes))
    resumed = Checkpoints(call.out, print).newest()
    merged = merge(call.given, records_of(call.out, resumed and resumed.state.config, call.given))
    return specify_run(merged, resumed, Cluster(), Cache(merged.settings), objective)


def flags(data, out, **changes):
    words = []
    for name, value in {**QUICK, "data": data, "out": out, **changes}.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return words


def parsed(line):
    name, *flags = without_launcher_flags(shlex.split(line.replace("bench track", "bench_track"), comments=True))
    return parse(import_module(f"minimind_ds.cli.{name}").Flags, name, flags)


def metrics(out, key=None):
    records = read_lines(Path(out) / "metrics.jsonl")
    return [record[key] for record in records] if key else records


def status(out):
    return json.loads((Path(out) / "run.json").read_text())["status"]


def saved_steps(out):
    return sorted(int(p.name[5:]) for p in Path(out).glob("checkpoints/step-*") if p.name[5:].isdigit())


def final_weights(out):
    return load_file(Path(out) / "model/model.safetensors")


def same_weights(first, second):
    ours, theirs = final_weights(first), final_weights(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def environment(**extra):
    clean = child_environment()
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT / 'tests'}{os.pathsep}{clean['PYTHONPATH']}",
    }
    return {**clean, **paths, **{name: str(value) for name, value in extra.items()}}


def fake_programs(folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{environment()['PATH']}"}


def fake_nvidia_smi(folder, name, driver, capability):
    script = f"if [[ $1 == *compute_cap ]]; then echo '{capability}'; else echo '{name}, {driver}'; fi"
    return fake_programs(folder, **{"nvidia-smi": script})


def run(command, timeout=240, check=True, env=None, **options):
    with started(command, env, **options) as process:
        code = process.wait(timeout)
        assert code == 0 or not check, process.output()
        return subprocess.CompletedProcess(command, code, process.output())


@contextlib.contextmanager
def started(command, env=None, fresh=False, **options):
    """A process with its output in a file. It and its descendants are ended with the block.

    `fresh` asks for a new interpreter, where a fork with the imports done would serve.
    """
    command, env = list(map(str, command)), env or environment()
    with tempfile.NamedTemporaryFile() as log:
        if not fresh and not options and forked.can_run(command, env):
            process = forked.Process(command, env, log.name)
        else:
            options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, **options}
            process = subprocess.Popen(command, env=env, start_new_session=True, **options)
        process.output = lambda: Path(log.name).read_text(errors="replace")
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()


@contextlib.contextmanager
def started_ranks(count, command, **variables):
    """Ranks with no launcher above them, so that each one's exit status can be seen. A list counts each node's."""
    local_ranks = [rank for ranks in (count if isinstance(count, list) else [count]) for rank in range(ranks)]
    shared = {"WORLD_SIZE": len(local_ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"} if isinstance(count, list) else {}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(command, environment(RANK=rank, LOCAL_RANK=local, **shared | variables)))
            for rank, local in enumerate(local_ranks)
        ]


def on_ranks(count, function, *arguments):
    """Call a test module's function on each of `count` ranks."""
    command = [sys.executable, ROOT / "tests/call.py", function.__code__.co_filename, function.__name__]
    with started_ranks(count, [*command, json.dumps(arguments, default=str)]) as ranks:
        wait_for(lambda: all(r.poll() is not None for r in ranks) or any(r.poll() for r in ranks), seconds=400)
        assert [rank.poll() for rank in ranks] == [0] * len(ranks), "\n".join(rank.output()[-3000:] for rank in ranks)
        return ranks[0].output()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_step(out, step, process):
    wait_for(lambda: len(metrics(out)) >= step or process.poll() is not None)
    assert process.poll() is None, process.output()
