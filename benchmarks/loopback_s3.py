"""A real S3 server on loopback, for the tests and the benchmarks. It needs SeaweedFS's `weed` on the PATH."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

BUCKET, LOOPBACK = "runs", "127.0.0.1"
KEY_ID, SECRET, READER_KEY_ID = "LOOPBACKWRITERKEY", "loopback-secret-0123456789", "LOOPBACKREADERKEY"
PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
START_SECONDS = 90


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    variables: dict[str, str]  # for a client's environment
    files: Any  # an fsspec file system


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def serving(folder: Path, host: str = LOOPBACK) -> Iterator[Server]:
    """The server keeps its data in `folder`, and has one empty bucket."""
    import s3fs

    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in ((KEY_ID, ["Admin", "Read", "Write", "List"]), (READER_KEY_ID, ["Read", "List"]))
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    ports = dict(zip(PORT_FLAGS, _free_ports(len(PORT_FLAGS)), strict=True))
    command = ["weed", "server", f"-dir={folder}", f"-ip={host}", "-s3", f"-s3.config={folder}/keys.json"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.raftHashicorp", "-volume.max=100"]
    command += ["-master.electionTimeout=200ms", "-master.heartbeatInterval=100ms", "-volume.minFreeSpace=0"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    variables = {
        "AWS_ENDPOINT_URL": f"http://{host}:{ports['-s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        # The client must look for credentials nowhere else, and least of all at a cloud's metadata address.
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": host,
    }
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        files = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        _make_bucket(files, (host, ports["-s3.port"]), folder / "log")
        yield Server(process, variables, files)
    finally:
        process.kill()
        process.wait()
        for name in variables:
            os.environ.pop(name)
        os.environ.update({name: earlier[name] for name in variables if name in earlier})


def _make_bucket(files: Any, address: tuple[str, int], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address):
            files.makedirs(BUCKET, exist_ok=True)
            files.pipe_file(f"{BUCKET}/ready", b"x" * 4096)  # the first write makes the server's volumes
            return
        time.sleep(0.1)
    raise RuntimeError(f"the S3 server did not start:\n{log.read_text()[-2000:]}")


if __name__ == "__main__":  # loopback_s3.py FOLDER HOST, for a server inside a network namespace
    with serving(Path(sys.argv[1]), sys.argv[2]) as server:
        print(json.dumps(server.variables), flush=True)
        server.process.wait()
