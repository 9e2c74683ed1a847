"""Moving a request and its KV blocks from one actor to another."""
