"""Utilities with no reinforcement learning in them: validation, files and JSON values."""
