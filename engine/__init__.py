"""What both roles run: the scheduler, the KV pool and the step."""
