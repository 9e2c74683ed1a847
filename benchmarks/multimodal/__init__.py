"""The vision encoder, and the time to first token with an image."""
