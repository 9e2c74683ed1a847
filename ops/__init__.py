"""Typed wrappers over csrc/, the kernel build, devices and the tensor-library adapters."""
