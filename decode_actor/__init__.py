"""The decode role: takes hand-offs and generates tokens."""
