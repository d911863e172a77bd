"""`clean` beside datatrove doing the same steps: MinHash, repetition, and overlap with a test set. One core each.

python benchmarks/clean_speed.py CORPUS.jsonl TEST_SET.jsonl [PYTHON_WITH_DATATROVE]
"""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def datatrove(corpus: Path, tests: Path, out: Path) -> None:
    """The pipeline of the examples, with a filter for the test set. It prints its seconds, less its imports."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import datatrove_pipeline
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.utils.text import ngrams, simplify_text
    from datatrove.utils.word_tokenizers import load_word_tokenizer

    # Its own decontamination takes only lighteval's tasks. This is the same work: its words, in runs of 12.
    tokenizer = load_word_tokenizer(datatrove_pipeline.LANGUAGE)

    def runs(text: str) -> set[tuple[str, ...]]:
        return set(ngrams(tokenizer.word_tokenize(simplify_text(text)), 12))

    @functools.cache  # on first use: datatrove copies its steps, and cannot copy a tokenizer that has been used
    def known() -> set[tuple[str, ...]]:
        return {run for line in tests.read_bytes().splitlines() for run in runs(json.loads(line)["question"])}

    (out / "source").mkdir()
    (out / "source/corpus.jsonl").symlink_to(corpus.resolve())
    stages = datatrove_pipeline.stages(str(out / "source"), str(out))
    stages[-1][0].insert(-1, LambdaFilter(lambda document: known().isdisjoint(runs(document.text))))
    began = time.perf_counter()
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=1, logging_dir=f"{out}/logs/{number}").run()
    print(time.perf_counter() - began)


def main(corpus: str, tests: str, python: str = sys.executable) -> None:
    megabytes, seconds = Path(corpus).stat().st_size / 1e6, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in (("one core", ["--workers", "1"]), ("all cores", [])):
            began = time.perf_counter()
            command = [sys.executable, "-m", "minimind_ds", "clean", corpus, "--against", tests, *flags]
            subprocess.run([*command, "--out", f"{scratch}/{name}"], check=True, stdout=subprocess.DEVNULL)
            seconds[f"minimind-ds with its start-up, {name}"] = time.perf_counter() - began
        peer = subprocess.run([python, __file__, "--peer", corpus, tests, scratch], check=True, capture_output=True)
        seconds["datatrove, one core"] = float(peer.stdout.split()[-1])
    for name, taken in seconds.items():
        print(f"{name}: {megabytes / taken:.3g} MB/s, {seconds['datatrove, one core'] / taken:.1f} times datatrove's")


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        datatrove(*map(Path, sys.argv[2:]))
    else:
        main(*sys.argv[1:])
