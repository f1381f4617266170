"""What is stored and sent: frozen, typed, and free of I/O."""
