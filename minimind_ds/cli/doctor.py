"""`minimind-ds doctor`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from minimind_ds.cli.output import JsonFlag, print_json, print_table
from minimind_ds.config.settings import Settings
from minimind_ds.config.units import Count
from minimind_ds.files import default_cache_dir
from minimind_ds.runtime import launch_env


class Flags(Settings):
    """Check versions, devices, compiler, memory, disk and MPI. Under a launcher, check every rank and the network."""

    out: Path = Path("runs")
    """Where runs will be written."""
    cache_dir: Path | None = None
    """Where token stores will be kept."""
    model: str = "26m"
    """Under a launcher: the preset or config.json for which the link is judged."""
    tokens_per_step: Count | None = None
    """And its step, as `plan` gives it. Default: 32768 on a GPU, and 4096 on a CPU."""
    as_json: JsonFlag = False


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.checks.doctor import check_cluster, check_machine
    from minimind_ds.model.presets import named_shape
    from minimind_ds.runtime.cluster import join
    from minimind_ds.runtime.signals import StopRequest

    folders = {"--out": flags.out, "--cache-dir": flags.cache_dir or default_cache_dir()}
    if not launch_env.under_launcher():
        checks = check_machine(folders)
    else:
        with join(StopRequest()) as cluster:
            checks = check_machine(folders, cluster.device.index or 0)
            if cluster.size > 1:
                checks = check_cluster(cluster, checks, named_shape(flags.model), flags.tokens_per_step)
        if not cluster.is_leader:
            return 0
    healthy = all(check.level != "error" for check in checks)
    if flags.as_json:
        print_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
    else:
        print_table([(c.level, c.name, f"{c.found} -> {c.fix}" if c.fix else c.found) for c in checks])
    return 0 if healthy else 1
