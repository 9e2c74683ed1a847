"""The time and host memory that loading a checkpoint takes."""
