"""Tables, charts and screens that commands print."""
