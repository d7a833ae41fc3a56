"""Adapters from a user's environment to its spaces, model and action masks."""
