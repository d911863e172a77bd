"""A small run of each later stage, on the files of the `stage_files` fixture."""

from pathlib import Path

STAGES = [
    "lora",
    "replay",
    "replay with lora",
    "dpo",
    "dpo with lora",
    "distillation",
    "grpo",
    "grpo with lora",
    "on-policy",
]


def stage_flags(stage, folder):
    """For `helpers.train`, but for `out`."""
    folder = Path(folder)
    objective = {
        "lora": {"data": folder / "chats.jsonl", "lora_rank": 4},
        "replay": {"data": folder / "chats.jsonl", "replay_weight": 1.5},
        "dpo": {"data": folder / "pairs.jsonl"},
        "distillation": {"data": folder / "text.jsonl", "teacher": folder / "pretrained", "max_seq_len": 32},
        "on-policy": {"data": folder / "prompts.jsonl", "teacher": folder / "teacher", "max_new_tokens": 8},
        "grpo": {
            "data": folder / "prompts.jsonl",
            "reward": f"{folder / 'rewards.py'}:odd",
            "group_size": 3,
            "max_new_tokens": 8,
            "temperature": 0.9,
            "kl_weight": 0.5,
        },
    }[stage.removesuffix(" with lora")]
    adapters = {"lora_rank": 4} if stage.endswith("with lora") else {}
    shared = {"init_from": folder / "chat", "model": None, "max_seq_len": 96, "tokens_per_step": 5 * 96}
    return shared | {"lr": 3e-3, "warmup_steps": 0, "steps": 2} | objective | adapters


def tool_flags(folder):
    """GRPO through the calculator, on the files of the `tool_files` fixture."""
    folder = Path(folder)
    task = {"data": folder / "first.jsonl", "init_from": folder / "run", "reward": "answer", "tools": "calculator"}
    sizes = {"group_size": 4, "max_new_tokens": 70, "max_seq_len": 160, "tokens_per_step": 5 * 160}
    return task | sizes | {"model": None, "lr": 1e-4, "warmup_steps": 0, "steps": 2}
