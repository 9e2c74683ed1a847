"""LoRA adapters on the host: PEFT's files, and the bytes of a device's slot."""
