"""Tool calls: each family's format (add one in formats.py), and the streaming parser."""
