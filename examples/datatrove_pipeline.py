"""Remove near copies and repetition with datatrove, for a corpus that is too large for one machine.

python examples/datatrove_pipeline.py FOLDER_OF_JSONL OUT [SLURM_PARTITION]
minimind-ds train --data OUT/kept --out runs/first
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from datatrove.executor import LocalPipelineExecutor, SlurmPipelineExecutor
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupFilter
from datatrove.pipeline.filters import GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

# jieba cuts Chinese into words, and leaves English words whole. Gopher's quality rules would drop all Chinese.
LANGUAGE = "cmn_Hani"


def stages(source: str, out: str) -> list[tuple[list[Any], int]]:
    """Each with its number of tasks. A task reads whole files, so a corpus should come in many."""
    config, tasks = MinhashConfig(), len(list(Path(source).iterdir()))
    signatures, buckets, copies = (f"{out}/{name}" for name in ("signatures", "buckets", "copies"))
    last = [MinhashDedupFilter(copies), GopherRepetitionFilter(language=LANGUAGE), JsonlWriter(f"{out}/kept")]
    return [
        ([JsonlReader(source), MinhashDedupSignature(signatures, config=config, language=LANGUAGE)], tasks),
        ([MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([MinhashDedupCluster(buckets, copies, config=config)], 1),
        ([JsonlReader(source), *last], tasks),
    ]


def main(source: str, out: str, partition: str | None = None) -> None:
    executor = None
    for number, (steps, tasks) in enumerate(stages(source, out)):
        shared = {"pipeline": steps, "tasks": tasks, "logging_dir": f"{out}/logs/{number}", "depends": executor}
        if partition:
            executor = SlurmPipelineExecutor(**shared, partition=partition, time="12:00:00", mem_per_cpu_gb=4)
        else:
            executor = LocalPipelineExecutor(**shared, workers=1)
    executor.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
