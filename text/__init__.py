"""Text in and out of a model: prompts into requests, and tokens into text. No tensors."""
