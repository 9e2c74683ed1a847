"""Coarse models of actors, under the real router, step sizing and controller policy."""
