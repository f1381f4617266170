"""The job queue for a shared GPU workstation."""
