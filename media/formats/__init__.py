"""Decoders for image and video files."""
