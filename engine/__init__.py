"""One model on one actor: the scheduler, the KV cache and the model runner. Both roles run it."""
