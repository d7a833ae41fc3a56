"""Stochastic approximation with no MDP, on the same engine: `sa_rl.sa.run`."""
