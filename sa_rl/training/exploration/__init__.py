"""Directed exploration: behavior policies that are planned in the empirical model of a run."""
