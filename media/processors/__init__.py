"""Multimodal processors, one for each model family. Add a new one to registry.py."""
