"""Runners, which supply the learners with samples from a model, an environment or a dataset."""
