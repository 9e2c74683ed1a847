"""One file per model family, which turns its config.json into an Architecture."""
