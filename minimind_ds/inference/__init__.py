"""A model in use: loading it with its tokenizer, and generating text."""
