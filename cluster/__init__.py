"""The Ray Serve application: ingress, controller and workers. Only this package imports Ray."""
