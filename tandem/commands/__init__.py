"""The commands for operators: status, doctor and bench."""
