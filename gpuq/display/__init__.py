"""How jobs and GPUs are put into words, tables and charts, for the command line, top and the dashboard."""
