"""The README.md of an exported folder. It is made from figures alone, so it holds no path, key or user's text."""

from __future__ import annotations

from typing import Any

from minimind_ds.model.folder import STAGES, SavedModel

CARD = "README.md"
SCORES = {"loss": "loss", "bits_per_byte": "bits a byte", "reward_accuracy": "pairs ranked rightly", "reward": "reward"}
HEADER = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- minimind-ds
---
"""
LOADING = """\
## How to load it

```python
from transformers import pipeline

model = pipeline("text-generation", model="{name}")
print(model({prompt}, max_new_tokens=64)[0]["generated_text"])
```

With minimind-ds, run `minimind-ds generate {name}`.
"""


def _row(stage: dict[str, Any]) -> str:
    scores = ", ".join(f"{words} {stage['scores'][key]:.4g}" for key, words in SCORES.items() if key in stage["scores"])
    tokens = f"{stage['tokens']:,}" if stage["tokens"] else ""
    return f"| {stage['stage']} | {stage['steps']:,} | {tokens} | {scores} |"


def model_card(model: SavedModel, chats: bool, name: str) -> str:
    """`name` is what the model is loaded by."""
    shape, stages = model.shape, model.trained.get(STAGES, [])
    about = (
        f"It has {shape.parameters:,} parameters in {shape.layers} layers, a vocabulary of {shape.vocab_size:,}, "
        f"and a context of {model.context_length:,} tokens."
    )
    parts = [HEADER, f"# A small {'chat' if chats else 'language'} model\n", f"{about}\n"]
    if stages:
        origin = (
            "from another model, whose training is not listed" if stages[0]["from_model"] else "from random weights"
        )
        table = [
            "| stage | steps | tokens trained on | on its validation set |",
            "|---|---|---|---|",
            *map(_row, stages),
        ]
        parts += ["## Training\n", f"It was trained with minimind-ds, {origin}.\n", "\n".join(table) + "\n"]
    prompt = '[{"role": "user", "content": "Hello!"}]' if chats else '"The"'
    return "\n".join([*parts, LOADING.format(name=name, prompt=prompt)])
