"""The instance bound: a high-probability bound from an operator's Jacobian and noise covariance."""

from sa_rl.bounds.instance.bound import (
    compute_instance_bound,
    needs_projection,
    suggest_instance_stepsize,
)

__all__ = ["compute_instance_bound", "needs_projection", "suggest_instance_stepsize"]
