"""Training an MTP head for a frozen model."""
