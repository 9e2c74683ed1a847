"""What the controller decides: pure functions of the actors' reports, a memory and the time."""
