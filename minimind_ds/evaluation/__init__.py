"""Judge a model by its loss, its replies or benchmark tasks, and answer prompts in bulk."""
