"""Model families, the layers that they share, and checkpoint loading. Start at registry.py."""
