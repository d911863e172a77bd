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
COMMON = [
    *("data", "out", "model", "init_from", "valid", "epochs", "tokens", "max_seq_len"),
    *("lora_rank", "reward", "teacher", "time_limit", "deepspeed_config"),
]
BY_TOPIC = {
    "data": ["data_weights", "task", "tokenizer", *ReadSettings.model_fields, "cache_dir"],
    "model": ["hidden_size", "num_hidden_layers", "model_code", "add_tokens"],
    "method": list(MethodSettings.model_fields),
    "batch": [
        *("micro_batch_size", "accumulation_steps", "tokens_per_step", "batching"),
        *("precision", "compression", "matmul", "compile", "cuda_graphs", "gradient_checkpointing", "memory_limit"),
    ],
    "recipe": [
        *("steps", "optimizer", "lr", "weight_decay", "dropout", "schedule", "decay_share", "warmup_steps"),
        *("bpe_dropout", "word_dropout", "fragment_length", "average_weights"),
        *("lr_scaling", "lr_reference_tokens", "seed"),
    ],
    "operation": [
        *(
            "settings",
            "resume",
            "branch_from",
            "stop_after",
            "save_every",
            "keep_every",
            "eval_every",
            "target_perplexity",
        ),
        *("stop_at_target", "divergence_guard", "grad_norm_warning", "report_to", "log_samples", "price_per_hour"),
    ],
}
GROUPS = {"common": COMMON} | {
    topic: [name for name in names if name not in COMMON] for topic, names in BY_TOPIC.items()
}


def run(flags: TrainSettings) -> int:
    """Do the command, and return its exit status."""
    return Paused.exit_status if run_training(flags).status == "paused" else 0
