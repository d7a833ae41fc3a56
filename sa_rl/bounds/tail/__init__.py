"""The high-probability bound for independent samples."""

from sa_rl.bounds.tail.bound import suggest_tail_stepsize, tail_bound

__all__ = ["suggest_tail_stepsize", "tail_bound"]
