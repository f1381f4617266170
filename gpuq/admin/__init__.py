"""gpuq under systemd: its units, installing them, and checking a machine."""
