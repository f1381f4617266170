"""The scheduling policy in virtual time, beside models of simpler ones."""
