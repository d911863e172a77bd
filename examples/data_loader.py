"""The token-budget sampler in a plain PyTorch loop."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from minimind_ds import Collator, TokenBudgetSampler

dataset = [list(range(start, start + 5 + start % 40)) for start in range(200)]  # any token lists
rows = TokenBudgetSampler(dataset, max_seq_len=64)
loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, collate_fn=Collator(max_seq_len=64))

config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
losses = []
for batch in loader:  # 4 x 64 tokens each
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}")
