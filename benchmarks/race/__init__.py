"""Races gpuq against other queues, each on a simulated machine of its own."""
