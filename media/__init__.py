"""Multimodal input: from the images and videos that a caller sends to pictures. No tensors."""
