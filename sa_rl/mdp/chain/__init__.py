"""The Markov chain of the samples, with or without a time limit."""

from sa_rl.mdp.chain.sampling import SAMPLING_MODES, SamplingChain, build_state_sum_matrix

__all__ = ["SAMPLING_MODES", "SamplingChain", "build_state_sum_matrix"]
