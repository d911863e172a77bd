"""Reward functions as people write them, for test_user_functions.py."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from pathlib import Path


def _score(text):
    return float(len(text) % 3)


def plain(prompts, completions):
    return list(map(_score, completions))


def changes_folder(completions, **kwargs):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    return plain(None, completions)


def ends_a_child(completions, **kwargs):
    child = multiprocessing.Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    return plain(None, completions)


def uses_a_pool(completions, **kwargs):
    with multiprocessing.Pool(1) as pool:
        return pool.map(_score, completions)


async def is_async(completions, **kwargs):
    await asyncio.sleep(0)
    return plain(None, completions)


def by_progress(completions, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("lengths", list(map(len, completions)))
    return plain(None, completions)


def abstains(completions, **kwargs):
    return [None] + [-1.0] * (len(completions) - 1)


def hangs(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 2:
        Path(os.environ["HANGING_SIGN"]).touch()
        time.sleep(3600)
    return plain(None, completions)


def overflows(completions, trainer_state, **kwargs):
    return [10**400 if trainer_state.global_step else 0] * len(completions)


def crashes(completions, trainer_state, **kwargs):
    return os._exit(3) if trainer_state.global_step else plain(None, completions)


def wants_a_missing_column(completions, golden):
    return golden
