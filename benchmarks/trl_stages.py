"""Peer: TRL's DPO, GRPO and LoRA fine-tuning, without gradient checkpointing, and with examples sorted by length."""

from __future__ import annotations

import itertools
import json
import tempfile
from typing import Any

import peer
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from minimind_ds.rewards.built_in import length


class Timing(TrainerCallback):
    """The collator and the reward function count each micro-batch's reply tokens, real and computed positions."""

    def __init__(self, counts_a_step: int) -> None:
        self.counts: list[tuple[int, int, int]] = []
        self.counts_a_step = counts_a_step

    def on_train_begin(self, *arguments: Any, **options: Any) -> None:
        self.recorder = peer.Recorder()

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        tokens, real, computed = map(sum, zip(*self.counts[: self.counts_a_step], strict=True))
        del self.counts[: self.counts_a_step]
        self.recorder.step(tokens, tokens * computed / real)

    def counting(self, collator: Any) -> Any:
        def collate(examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
            batch = collator(examples)
            replies = batch["completion_mask"] if "completion_mask" in batch else batch["labels"] != peer.IGNORE
            self.counts.append((int(replies.sum()), int(batch["attention_mask"].sum()), replies.numel()))
            return batch

        return collate

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **others: Any) -> list[float]:
        lengths = list(map(len, completion_ids))
        self.counts.append((sum(lengths), sum(lengths), max(lengths) * len(lengths)))
        return length(9999, 9999, completions)


class TokenisedDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *others: Any) -> Dataset:
        return dataset


def by_length(examples: list[dict[str, Any]], size: int, count: int) -> Dataset:
    """`count` micro-batches in a random order, each of examples that are about equally long."""
    taken = list(itertools.islice(itertools.cycle(examples), size * count))
    taken.sort(key=lambda example: sum(map(len, example.values())))
    firsts = (torch.randperm(count) * size).tolist()
    return Dataset.from_list([example for first in firsts for example in taken[first : first + size]])


def build(args: Any, scratch: str) -> tuple[Any, Timing]:
    work = json.loads((args.workload / "stage.json").read_text())
    stage, options, size = work["stage"], work["options"], args.micro_batch_size
    tokenizer = AutoTokenizer.from_pretrained(args.workload / "model")
    parts = {"model": AutoModelForCausalLM.from_pretrained(args.workload / "model"), "processing_class": tokenizer}
    settings = {
        "output_dir": scratch,
        "max_steps": args.steps,
        "bf16": args.precision == "bf16",
        "fp16": args.precision == "fp16",
        "tf32": False if torch.cuda.is_available() else None,
        "use_cpu": not torch.cuda.is_available(),
        "torch_compile": args.compile,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    if stage == "GRPO":  # a micro-batch of n rows holds about 4 n replies with their prompts
        replies = args.documents_per_step * options["group_size"]
        size = max(rows for rows in range(1, 4 * size + 1) if replies % rows == 0)
        settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": replies // size}
        settings |= {"num_generations": options["group_size"], "max_completion_length": options["max_new_tokens"]}
        timing, config = Timing(1), trl.GRPOConfig(shuffle_dataset=False, **settings)
        data = Dataset.from_list(work["examples"])
        return trl.GRPOTrainer(reward_funcs=timing.reward, args=config, train_dataset=data, **parts), timing

    timing = Timing(max(1, round(args.documents_per_step / size)))
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": timing.counts_a_step}
    settings |= {"train_sampling_strategy": "sequential"}
    parts["train_dataset"] = by_length(work["examples"], size, timing.counts_a_step * args.steps)
    if stage == "DPO":
        trainer = TokenisedDPOTrainer(args=trl.DPOConfig(beta=options["dpo_beta"], **settings), **parts)
    else:
        lora = LoraConfig(r=options["lora_rank"], lora_alpha=2 * options["lora_rank"], target_modules="all-linear")
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), peft_config=lora, **parts)
    trainer.data_collator = timing.counting(trainer.data_collator)
    return trainer, timing


def main() -> None:
    args = peer.arguments().parse_args()
    torch.manual_seed(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        trainer, timing = build(args, scratch)
        trainer.add_callback(timing)
        trainer.train()
    timing.recorder.write(args.result)


if __name__ == "__main__":
    main()
