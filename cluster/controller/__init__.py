"""The controller process: it starts and replaces workers, and rebalances them by its policy."""
