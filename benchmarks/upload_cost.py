"""What uploading costs a run: upload_cost.py DATA [more flags of train]

The same run goes to a folder and to a bucket, in turns. The S3 server runs on this machine, and its work counts too.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loopback_s3
import psutil

from minimind_ds.run_files import METRICS, read_lines

FLAGS = "--steps 1000 --tokens-per-step 2048 --save-every 10 --stop-after 32 --report-to none"
WARM_UP_STEPS, TURNS = 2, int(os.environ.get("TURNS", 2))


def measured(out: Path | str, cache: Path, flags: list[str]) -> tuple[float, int]:
    """Returns the tokens a second, with the time of the saves, and the process's peak memory."""
    command = [sys.executable, "-m", "minimind_ds", "train", *FLAGS.split(), "--cache-dir", str(cache), *flags]
    run, peak = psutil.Popen([*command, "--out", str(out)], stdout=subprocess.DEVNULL), 0
    while run.poll() is None:
        peak = max(peak, run.memory_info().rss)
        time.sleep(0.1)
    if run.returncode:
        sys.exit(f"the run in {out} failed")
    folder = out if isinstance(out, Path) else next(cache.glob(f"runs/*/{Path(out).name}"))
    first, *steps = read_lines(folder / METRICS)[WARM_UP_STEPS - 1 :]
    return sum(step["tokens"] for step in steps) / (steps[-1]["seconds"] - first["seconds"]), peak


def main(folder: Path, flags: list[str]) -> None:
    with loopback_s3.serving(folder):
        for turn in range(TURNS):
            places = folder / f"local-{turn}", f"s3://{loopback_s3.BUCKET}/run-{turn}"
            (local, local_peak), (bucket, bucket_peak) = (measured(out, folder / "cache", flags) for out in places)
            print(f"folder: {local:,.0f} tokens a second, {local_peak / 1e6:,.0f} MB")
            print(f"bucket: {bucket:,.0f} tokens a second, {bucket_peak / 1e6:,.0f} MB; {bucket / local - 1:+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), ["--data", *sys.argv[1:]])
