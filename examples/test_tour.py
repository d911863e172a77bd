"""`make tour-check`. The tour takes minutes, so this is no part of `make test`."""

import json
import subprocess
from itertools import pairwise
from pathlib import Path

TOUR = Path(__file__).with_name("tour.sh")
STAGES = ("pretrained", "fine-tuned", "self-taught", "dpo", "grpo")


def tour(folder):
    return subprocess.run([TOUR, folder], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_tour_ends_in_an_assistant_that_is_mostly_right(tmp_path):
    printed = tour(tmp_path)
    score = {stage: json.loads((tmp_path / f"{stage}.json").read_bytes())["reward"] for stage in STAGES}
    assert score["pretrained"] < 0.05
    assert all(score[earlier] < score[later] for earlier, later in pairwise(STAGES)), score
    assert score["self-taught"] > score["fine-tuned"] + 0.1
    assert score["grpo"] > max(0.75, score["dpo"] + 0.1)
    assert "316758" in printed.splitlines()[-1]

    results = [*tmp_path.glob("*/model/model.safetensors"), tmp_path / "assistant.gguf"]
    written = [path.stat().st_mtime_ns for path in results]
    assert tour(tmp_path).splitlines()[-9:] == printed.splitlines()[-9:]
    assert [path.stat().st_mtime_ns for path in results] == written
