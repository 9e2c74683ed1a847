"""Reads the bytes behind a media URL, within the server's limits."""
