"""What speculative decoding gains and costs."""
