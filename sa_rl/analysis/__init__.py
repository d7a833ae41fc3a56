"""Errors, bounds, reports and sample complexity of an agent's runs."""
