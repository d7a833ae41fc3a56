"""The built-in MDPs."""
