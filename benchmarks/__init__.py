"""Scripts that measure speed, memory and accuracy. README.md is their index."""
