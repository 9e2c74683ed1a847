"""The controller and the router on simulated GPUs, with step costs measured on a real one."""
