"""`gpuq top`, and the charts that other commands draw in a terminal too."""
