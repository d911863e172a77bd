"""The `minimind-ds` command: choose the subcommand, parse its flags, turn errors into exit statuses."""

from __future__ import annotations

import atexit
import importlib
import io
import os
import re
import sys
import time
from contextlib import suppress
from typing import NoReturn

from minimind_ds import __version__
from minimind_ds.errors import InputError, MinimindError, suggestion
from minimind_ds.privacy import as_private_as
from minimind_ds.runtime import launch_env
from minimind_ds.terminal import masked, printable

COMMANDS = {
    "train": "pretrain, fine-tune, LoRA, DPO, distil or GRPO; the same command again resumes",
    "clean": "remove copies, test questions and junk from a corpus",
    "prepare": "tokenise files into a store, and show what they hold",
    "plan": "batch arithmetic, memory, time and cost, without training",
    "check": "lint DeepSpeed JSON files and take real steps with them",
    "doctor": "check this machine or, under a launcher, the cluster",
    "eval": "a model's reward on some prompts, its loss, or its benchmark scores",
    "generate": "continue a text, chat, or answer a file of prompts",
    "serve": "an OpenAI-compatible server and a chat page, by llama.cpp",
    "export": "write a Hugging Face folder, an upstream .pth or a GGUF",
    "report": "one HTML page on one or several runs",
    "bench": "measure speed and memory on this device; `bench track` measures the time to a loss",
    "demo": "train a small model on Python's own documentation",
}
OTHER_NAMES = {
    "chat": "generate --chat",
    "infer": "generate",
    "dedup": "clean",
    "convert": "export",
    "tokenize": "prepare",
    **dict.fromkeys(("pretrain", "sft", "finetune", "lora", "dpo", "distill", "grpo", "resume"), "train"),
}
USAGE = "usage: minimind-ds COMMAND [flags]; minimind-ds COMMAND --help lists the flags\n\n" + "\n".join(
    f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()
)
# A launcher kills every rank when one fails, so the silent ones let the one that prints go first.
SILENT_RANK_WAIT_SECONDS = 1.5


def without_launcher_flags(arguments: list[str]) -> list[str]:
    """The arguments, less those that launchers add or that people add for them."""
    words = []
    remaining = iter(arguments)
    for word in remaining:
        if re.fullmatch(r"--local[-_]rank", word):
            next(remaining, None)
        elif not re.fullmatch(r"--local[-_]rank=.*", word):
            words.append(word)
    kept = []
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word != "--deepspeed":
            kept.append(word)
        elif not following.startswith("-"):
            kept.append("--deepspeed-config")  # the Trainer's habit is `--deepspeed FILE`
    return kept


def dispatch(arguments: list[str]) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    name, *flags = without_launcher_flags(arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"minimind-ds {__version__}" if name == "--version" else USAGE)
        return 0
    if name not in COMMANDS:
        hint = f"; did you mean {OTHER_NAMES[name]}?" if name in OTHER_NAMES else suggestion(name, COMMANDS)
        raise InputError(f"there is no command {name!r}{hint}\n{USAGE}")
    from minimind_ds.cli.parsing import parse

    if name == "bench" and flags[:1] == ["track"]:
        name, flags = "bench track", flags[1:]
    command = importlib.import_module(f"minimind_ds.cli.{name.replace(' ', '_')}")
    groups, description = getattr(command, "GROUPS", None), getattr(command, "DESCRIPTION", None)
    parsed = parse(command.Flags, name, flags, groups, description)
    with as_private_as(parsed.inputs()):
        return int(command.run(parsed))


def main(arguments: list[str] | None = None) -> NoReturn:
    """The entry point: our errors become one message and an exit status."""
    if sys.platform == "win32":
        sys.exit("error: minimind-ds needs Linux. On Windows, run it in WSL 2 or in Docker.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal in GBK or ASCII cannot show every character
        sys.stdout.reconfigure(errors="backslashreplace")
    # C++ stack traces from torch's networking would bury our own message.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors make a CPU's step a little faster
    try:
        status = dispatch(sys.argv[1:] if arguments is None else arguments)
    except MinimindError as error:
        status = error.exit_status
        _report(str(error), prints=launch_env.local_rank() == 0 or not error.on_every_rank)
        if not error.on_every_rank:
            os._exit(status)  # tidying up would wait for ranks that are gone
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        status = InputError.exit_status
        _report(f"{error.filename}: {error.strerror}" if error.filename else str(error), prints=True)
    except KeyboardInterrupt:
        status = 130
    cluster = sys.modules.get("minimind_ds.runtime.cluster")
    had_other_ranks = bool(cluster and cluster.disconnect())
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # the terminal is gone, and Python would turn that into status 120
            os._exit(status)
    if had_other_ranks:
        # A thread of torch's networking may still be at work, and aborts the process if Python is torn down under it.
        atexit._run_exitfuncs()
        os._exit(status)
    sys.exit(status)


def _report(message: str, prints: bool) -> None:
    if not prints:
        time.sleep(SILENT_RANK_WAIT_SECONDS)
        return
    with suppress(OSError):
        print(f"error: {printable(masked(message))}", file=sys.stderr, flush=True)
