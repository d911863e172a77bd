"""Real processes that start at once: forks of a server that has already imported torch and DeepSpeed.

Those imports take seconds, and the tests start about a hundred processes.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "deepspeed", "minimind_ds.train.run", "minimind_ds.report.page"]
)


def can_run(command, env):
    """A script or module of this Python, on the CPU: DeepSpeed has chosen its device by the time it is imported."""
    on_cpu = env.get("DS_ACCELERATOR") == os.environ.get("DS_ACCELERATOR") == "cpu"
    return on_cpu and command[0] == sys.executable and (command[1] == "-m" or command[1].endswith(".py"))


def _become(arguments, env, log_path):
    os.setsid()
    gc.freeze()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ.clear()
    os.environ.update(env)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Process:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, env, log_path):
        self.command = command
        self._process = CONTEXT.Process(target=_become, args=(command[1:], env, log_path))
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.command, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)
