"""GPU memory caps that need no change to the job's script, and the frameworks' own peaks."""
