"""The daemon: it alone writes job records, decides what starts, and answers clients."""
