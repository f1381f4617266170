"""What every client needs. None of it imports Redis, RQ or NVML."""
