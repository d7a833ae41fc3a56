"""The algorithms that implement `sa_rl.mdp.planning` and `sa_rl.mdp.average`."""
