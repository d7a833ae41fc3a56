"""Readers and writers of models and datasets. Readers return columns, and build no model."""
