"""What is on this machine: GPUs, processes, and other queues' reservations."""
