"""The Ray Serve application and the actors that host the roles."""
