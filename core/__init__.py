"""Configuration, request and message types, and block accounting. No tensors."""
