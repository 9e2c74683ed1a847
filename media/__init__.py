"""Images and video, from what a caller sends to the pictures of a prompt. No tensors."""
