"""Builders of the `Linearization` that the instance bound reads."""
