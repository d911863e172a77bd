"""`minimind-ds train`."""

from __future__ import annotations

from minimind_ds.api import run_training
from minimind_ds.config.settings import MethodSettings, ReadSettings, TrainSettings
from minimind_ds.errors import Paused

Flags = TrainSettings
DESCRIPTION = f"""{TrainSettings.__doc__}
  minimind-ds train --data corpus.jsonl --out runs/first
  minimind-ds train --data chats.jsonl --init-from runs/first --out runs/chat
  minimind-ds train --data pairs.jsonl --init-from runs/chat --out runs/dpo"""
GROUPS = {
    "data": ["data", "data_weights", "valid", *ReadSettings.model_fields, "cache_dir"],
    "model": ["model", "init_from", "tokenizer", "max_seq_len"],
    "method": list(MethodSettings.model_fields),
    "batch": [
        *("deepspeed_config", "micro_batch_size", "accumulation_steps", "tokens_per_step", "batching"),
        *("precision", "compile", "gradient_checkpointing", "memory_limit"),
    ],
    "recipe": [
        *("steps", "epochs", "tokens", "optimizer", "lr", "weight_decay", "schedule", "warmup_steps"),
        *("lr_scaling", "lr_reference_tokens", "seed", "recipe_version"),
    ],
    "operation": [
        *("out", "settings", "resume", "stop_after", "time_limit", "save_every", "eval_every", "target_perplexity"),
        *("stop_at_target", "divergence_guard", "grad_norm_warning", "report_to", "price_per_hour"),
    ],
}


def run(flags: TrainSettings) -> int:
    """Do the command, and return its exit status."""
    return Paused.exit_status if run_training(flags).status == "paused" else 0
