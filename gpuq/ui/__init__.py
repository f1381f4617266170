"""The terminal output, `top` and the dashboard. The modules at this level hold what those three share."""
