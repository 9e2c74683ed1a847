"""`tandem doctor`: checks the machine, then runs each op and a tiny model on its device."""
