"""One file per architecture, the layers that they share, and checkpoint loading."""
