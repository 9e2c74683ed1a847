"""The HTTP API. `routes.Api` builds the app, and each *_routes.py has one group of routes."""
