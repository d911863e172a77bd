"""Peer: MiniMind's recipe in plain PyTorch. One document a row, padded; AdamW at 5e-4 on a cosine."""

from __future__ import annotations

import math
import os
from typing import Any

import peer
import torch
import torch.nn.functional as F

PEAK_RATE = 5e-4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def padded(documents: list[torch.Tensor], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.zeros(len(documents), width, dtype=torch.long)
    targets = torch.full_like(inputs, peer.IGNORE)
    for row, tokens in enumerate(documents):
        inputs[row, : len(tokens) - 1], targets[row, : len(tokens) - 1] = tokens[:-1], tokens[1:]
    return inputs.to(DEVICE, non_blocking=True), targets.to(DEVICE, non_blocking=True)


def mean_loss(model: Any, inputs: torch.Tensor, targets: torch.Tensor, precision: str) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.float16 if precision == "fp16" else torch.bfloat16, enabled=precision != "fp32"):
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def held_out_loss(model: Any, documents: list[torch.Tensor], precision: str) -> float:
    total = sum(float(mean_loss(model, *padded([d], len(d) - 1), precision)) * (len(d) - 1) for d in documents)
    return total / sum(len(d) - 1 for d in documents)


def main() -> None:
    parser = peer.arguments()
    parser.add_argument("--eval-every", type=int, default=0)
    parser.add_argument("--skip-padding", action="store_true", help="the same losses, sooner: for curves, not timing")
    args = parser.parse_args()
    train, valid = peer.documents(args.workload, "train"), peer.documents(args.workload, "valid")
    width = max(map(len, train)) - 1
    model = peer.model(args.workload, args.seed).to(DEVICE)
    forward = torch.compile(model) if args.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_RATE)
    scaler = torch.amp.GradScaler(DEVICE, enabled=args.precision == "fp16")
    order = torch.randperm(len(train)).tolist()
    recorder = peer.Recorder()
    for step in range(1, args.steps + 1):
        first = (step - 1) * args.documents_per_step
        batch = [train[order[i % len(order)]] for i in range(first, first + args.documents_per_step)]
        optimizer.param_groups[0]["lr"] = PEAK_RATE * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))
        tokens = sum(len(d) - 1 for d in batch)
        if args.skip_padding:
            batch.sort(key=len)
        # Weighted so that the step is upstream's one batch of documents, whatever the micro-batch.
        for start in range(0, len(batch), args.micro_batch_size):
            part = batch[start : start + args.micro_batch_size]
            inputs, targets = padded(part, len(part[-1]) - 1 if args.skip_padding else width)
            share = sum(len(d) - 1 for d in part) / tokens
            scaler.scale(mean_loss(forward, inputs, targets, args.precision) * share).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        recorder.step(tokens, len(batch) * width)
        if args.eval_every and (step % args.eval_every == 0 or step == args.steps):
            recorder.steps[-1]["valid_loss"] = held_out_loss(model, valid, args.precision)
            recorder.write(args.result)
            recorder.restart_clock()
    recorder.write(args.result)


if __name__ == "__main__":
    main()
    # The result is written. While Python shuts down, a thread of torch's that still wants the GIL aborts the process.
    os._exit(0)
