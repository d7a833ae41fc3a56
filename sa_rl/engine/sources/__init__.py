"""Sources of samples for the compiled loop."""
