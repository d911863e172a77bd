"""From the user's files to micro-batches: readers, tokenizer, token store, sampler, collation."""
