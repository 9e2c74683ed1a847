"""The ingress process: it serves HTTP, routes requests to workers and streams their tokens back."""
