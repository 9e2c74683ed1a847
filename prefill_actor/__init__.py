"""The prefill role: runs prompts and offers their blocks."""
