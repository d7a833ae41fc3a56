"""The robust algorithms, which learn the values under the worst model in an uncertainty set."""
