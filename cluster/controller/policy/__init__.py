"""What the controller decides: pure functions of the actors' reports, a state and the time."""
