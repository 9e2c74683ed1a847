"""Chat messages, and their way through the model's chat template."""
