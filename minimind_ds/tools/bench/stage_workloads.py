"""Pairs, conversations and prompts cut from the benchmark's text, and a model to start from, for the `stages` suite."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.settings import JobSettings, flag_name
from minimind_ds.data.sample.examples import Segment, Texts
from minimind_ds.data.sample.packing import Piece, each_piece
from minimind_ds.data.sample.prompts import Prompts
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.tokenize.chat import stop_ids_of
from minimind_ds.job.data import load_data, make_sampler
from minimind_ds.job.inputs import find_starting_model
from minimind_ds.job.method import Method
from minimind_ds.model.folder import write_model_folder
from minimind_ds.model.transformer import initial_weights
from minimind_ds.tools.bench.workload import Workload

# Each stage's flags. benchmarks/trl_stages.py reads them from the workload.
STAGES: dict[str, dict[str, Any]] = {
    "DPO": {"dpo_beta": 0.1, "dpo_sft_weight": 0},
    # The reward differs within every group, so that none is skipped as having nothing to teach.
    "GRPO": {"reward": "length:9999-9999", "group_size": 8, "max_new_tokens": 64},
    "LoRA": {"lora_rank": 16},
}
SAMPLED_ROWS = 4096


def _record(stage: str, text: str) -> dict[str, str]:
    """The first third of a text is the prompt, and the rest the reply."""
    prompt, reply = text[: len(text) // 3], text[len(text) // 3 :]
    if stage == "DPO":
        return {"prompt": prompt, "chosen": reply, "rejected": reply[len(reply) // 3 :]}
    return {"prompt": prompt} if stage == "GRPO" else {"prompt": prompt, "completion": reply}


def _ids(segment: Segment) -> tuple[list[int], list[int]]:
    reply = segment.targets[segment.targets != IGNORE].tolist()
    return segment.inputs[: len(segment.inputs) - len(reply) + 1].tolist(), reply


@dataclass(frozen=True)
class StageWorkload(Workload):
    """The peer gets the very examples of our steps."""

    stage: str

    def hand_to_peers(self, count: int, rows: int) -> int:
        examples = [
            self._example(step, piece) for step in self.first_steps(count, rows) for piece in each_piece(step.pieces)
        ]
        content = {"stage": self.stage, "options": STAGES[self.stage], "examples": examples}
        (self.folder / "stage.json").write_text(json.dumps(content))
        return len(examples) // count

    def _example(self, step: Step, piece: Piece) -> dict[str, Any]:
        if isinstance(step.examples, Prompts):
            return {"prompt": [{"role": "user", "content": step.examples.record(piece.example).as_given}]}
        (prompt, reply), *rejected = map(_ids, step.readable.read(piece))
        if rejected:
            return {"prompt_ids": prompt, "chosen_ids": reply, "rejected_ids": rejected[0][1]}
        return {"input_ids": prompt + reply, "labels": [IGNORE] * len(prompt) + reply}


def prepare_stage(stage: str, text: Workload, cache: Cache) -> StageWorkload:
    """The model has random weights. So it all but never ends a reply early, for any contender."""
    documents, folder = text.sampler.examples, text.folder / stage
    assert isinstance(documents, Texts)
    tokenizer, model = documents.store.tokenizer, folder / "model"
    model.mkdir(parents=True)
    write_model_folder(model, text.shape, initial_weights(text.shape, 0), tokenizer, stop_ids_of(tokenizer, True), {})

    longest = text.max_seq_len // 2  # both sides of a pair must fit a row
    segments = (documents.read(piece)[0] for piece in each_piece(text.first_steps(1, SAMPLED_ROWS)[0].pieces))
    texts = (tokenizer.decode(segment.inputs[1:longest].tolist()) for segment in segments)
    data = _write_lines(folder / "data.jsonl", [_record(stage, one) for one in texts if len(one.strip()) > 30])

    flags = {"data": data, "init_from": model, "max_seq_len": text.max_seq_len, **STAGES[stage]}
    settings = JobSettings(**flags, cache_dir=folder / "cache")
    cache = Cache(settings, cache.say)
    budget = Method.choose(settings, None).objective.reply_budget
    examples = load_data(settings, cache, find_starting_model(settings, cache, None), None, budget)
    words = [word for name, value in flags.items() for word in (flag_name(name), str(value))]
    words += ["--cache-dir", str(folder / "cache"), "--report-to", "none"]
    return StageWorkload(folder, text.shape, make_sampler(settings, examples, None), words, stage)


def _write_lines(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
