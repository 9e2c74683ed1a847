"""`tandem plan`: whether a model is served, which layouts fit, and how fast they might be."""
