"""Models for other programs: Hugging Face folders, upstream .pth files and GGUF."""
