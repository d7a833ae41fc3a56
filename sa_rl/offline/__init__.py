"""The value of a policy and a safe improvement of it, from a dataset or from rollouts."""
