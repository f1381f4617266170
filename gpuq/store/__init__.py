"""Redis: the private server, job records, and RQ's queue."""
