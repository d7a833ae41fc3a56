"""Learning from a dataset of transitions: its counts, its coverage and its fixed point."""
