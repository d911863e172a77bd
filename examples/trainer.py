"""The token-budget sampler in the Hugging Face Trainer."""

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from minimind_ds import Collator, TokenBudgetSampler

dataset = [{"input_ids": list(range(start, start + 5 + start % 40))} for start in range(200)]
config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
trainer = Trainer(
    LlamaForCausalLM(config),
    TrainingArguments(
        "runs/trainer", per_device_train_batch_size=4, num_train_epochs=1, learning_rate=1e-2, logging_steps=4
    ),
    train_dataset=TokenBudgetSampler(dataset, max_seq_len=64),
    data_collator=Collator(max_seq_len=64),
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
