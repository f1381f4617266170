"""`gpuq top`."""
