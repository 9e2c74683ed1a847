"""The worker process: a Ray actor that runs an engine in the prefill or the decode role."""
