"""Tokenizers, chat templates and streaming text. No tensors."""
