"""The paged KV cache: its memory, its layout, and who holds each block."""
