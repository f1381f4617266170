"""Running an attempt: starting, watching and stopping its processes, and classifying how it ended."""
