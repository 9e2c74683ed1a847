"""The ways of copying KV blocks between actors, one to a file. base.py has the interface."""
