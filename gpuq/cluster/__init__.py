"""One queue across several hosts. `multi_host` is the entry point, and a daemon with one host loads none of this."""
