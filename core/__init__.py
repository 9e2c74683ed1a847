"""What every other package shares: configs, requests, messages and errors. No tensors."""
