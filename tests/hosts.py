"""Two hosts, made as network namespaces. Each has its own name and its own disk."""

import contextlib

from helpers import DEEPSPEED, environment, run, started

from minimind_ds.bench.hosts import ADDRESSES
from minimind_ds.runtime.heartbeat import PATIENCE_VARIABLE


class Hosts:
    def __init__(self, folder, network):
        self.folder, self.network, self.names = folder, network, network.names
        self.local, self.hostfile = folder / "local", folder / "hostfile"
        self.hostfile.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
        for disk in (self.local, self.disk(0), self.disk(1)):
            disk.mkdir()
        (folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{a} host{n}\n" for n, a in enumerate(ADDRESSES))
        )

    def disk(self, number):
        """What that host sees as `local`."""
        return self.folder / f"disk{number}"

    def on(self, number, *command):
        mounts = f"mount --bind {self.disk(number)} {self.local} && mount --bind {self.folder}/hosts /etc/hosts"
        script = f'hostname host{number} && {mounts} && mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec "$@"'
        return ["ip", "netns", "exec", self.names[number], "unshare", "--uts", "sh", "-c", script, "sh", *command]

    def link(self, state):
        run(["ip", "-n", self.names[1], "link", "set", "eth0", state])

    @contextlib.contextmanager
    def without_ssh(self, *command):
        launcher = [*DEEPSPEED, "--hostfile", self.hostfile, "--no_ssh", "--master_addr", ADDRESSES[0], "--node_rank"]
        env = environment(**{PATIENCE_VARIABLE: 10})
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(started(self.on(node, *launcher, node, *command), env)) for node in range(2)]
