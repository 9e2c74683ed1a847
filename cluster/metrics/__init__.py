"""The Prometheus metrics: definitions.py names them, and exposition.py writes /metrics."""
