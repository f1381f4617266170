"""Tables and screens that commands print."""
