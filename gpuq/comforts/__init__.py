"""What spares a job's owner small troubles: ports, edited code, snapshots and notifications."""
