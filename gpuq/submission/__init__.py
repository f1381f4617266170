"""From what a user typed to a request for the daemon: sweeps, scripts, snapshots and warnings."""
