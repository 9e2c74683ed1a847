"""The simulator of `tandem plan` on public traces, with step costs measured on a real GPU."""
