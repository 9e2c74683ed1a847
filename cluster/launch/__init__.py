"""`tandem serve`: starting Ray or joining a cluster, deploying the application, and stopping.

These files import Ray only inside functions, since it reads ray_settings.py's variables on import.
"""
