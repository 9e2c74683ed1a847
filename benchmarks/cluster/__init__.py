"""A running cluster under faults, rebalancing and metrics scrapes."""
