"""Where a model reasons in its output: between two tags, or in a channel of its own."""
