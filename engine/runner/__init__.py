"""Runs a scheduled step on the device."""
