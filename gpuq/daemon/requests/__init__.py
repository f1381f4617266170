"""One handler for each request of the protocol. It returns the reply, or yields its parts."""
