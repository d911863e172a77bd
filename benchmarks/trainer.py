"""Peer: the Hugging Face Trainer, with documents grouped by length or flattened, with or without ZeRO-2."""

from __future__ import annotations

import itertools
import os
import tempfile
from typing import Any

import peer
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments, training_args

ZERO2 = {
    **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**25, "overlap_comm": False},
    "timers": {"throughput": {"enabled": False}},
}


def pad_to_longest(records: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    # Padding on the right needs no mask, which lets attention take its causal fast path.
    rows = [torch.as_tensor(record["input_ids"]) for record in records]
    return {"input_ids": pad_sequence(rows, True, 0), "labels": pad_sequence(rows, True, peer.IGNORE)}


def in_order(documents: list[torch.Tensor], size: int, count: int, grouped: bool) -> list[dict[str, list[int]]]:
    """`count` whole micro-batches, so that no short one makes the model compile again.

    On a real corpus `group_by_length` sorts 50 steps' documents together, but on a trial's few only one step's,
    which pads far more. So the trial's documents are sorted here, and the micro-batches shuffled.
    """
    taken = list(itertools.islice(itertools.cycle(documents), size * count))
    if grouped:
        taken.sort(key=len)
    firsts = (torch.randperm(count) * size).tolist()
    return [{"input_ids": tokens.tolist()} for first in firsts for tokens in taken[first : first + size]]


class Timing(TrainerCallback):
    """Counts each step's tokens from its documents' lengths, so that counting costs the device nothing."""

    def __init__(self, lengths: torch.Tensor, grouped: bool) -> None:
        """`lengths` is [steps, micro-batches, documents]."""
        self.tokens = (lengths - 1).sum((1, 2)).tolist()
        padded = lengths.amax(2, keepdim=True).expand_as(lengths) if grouped else lengths
        self.positions = padded.sum((1, 2)).tolist()

    def on_train_begin(self, *arguments: Any, **options: Any) -> None:
        self.recorder = peer.Recorder()

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        step = len(self.recorder.steps)
        self.recorder.step(self.tokens[step], self.positions[step])


def main() -> None:
    parser = peer.arguments()
    parser.add_argument("--layout", choices=["grouped", "flattened"], required=True)
    parser.add_argument("--zero2", action="store_true")
    parser.add_argument("--local_rank", type=int)
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if args.zero2:
        from minimind_ds.train.engine.zero_internals import prepare_deepspeed

        prepare_deepspeed(torch.device("cuda" if on_gpu else "cpu"))
        # transformers allows bf16 on a CPU only under `use_cpu`, which would turn DeepSpeed off.
        training_args.is_torch_bf16_gpu_available = lambda: True
    model = peer.model(args.workload, args.seed)
    if on_gpu and args.layout == "flattened":
        model.set_attn_implementation("flex_attention")  # else one long row costs its length squared
    size, grouped = args.micro_batch_size, args.layout == "grouped"
    accumulation = max(1, round(args.documents_per_step / size))
    batches_a_step = accumulation * int(os.environ.get("WORLD_SIZE", 1))
    records = in_order(peer.documents(args.workload, "train"), size, batches_a_step * args.steps, grouped)
    lengths = torch.tensor([len(record["input_ids"]) for record in records])
    timing = Timing(lengths.view(args.steps, batches_a_step, size), grouped)
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=accumulation,
            train_sampling_strategy="sequential",
            learning_rate=5e-4,
            bf16=args.precision == "bf16",
            fp16=args.precision == "fp16",
            tf32=False if on_gpu else None,  # compiling would turn it on, and minimind-ds's fp32 is fp32
            use_cpu=not on_gpu and not args.zero2,
            torch_compile=args.compile,
            deepspeed=ZERO2 if args.zero2 else None,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        collator = pad_to_longest if grouped else DataCollatorWithFlattening()
        Trainer(model, settings, data_collator=collator, train_dataset=records, callbacks=[timing]).train()
    timing.recorder.write(args.result)
    if torch.distributed.is_initialized():  # else NCCL's watchdog may outlive CUDA, and abort the process
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
