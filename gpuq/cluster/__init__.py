"""One queue across hosts. A lab with one machine loads none of this."""
