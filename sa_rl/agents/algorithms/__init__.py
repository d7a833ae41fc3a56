"""The algorithms: each file holds an update kernel, its settings and its agent class."""
