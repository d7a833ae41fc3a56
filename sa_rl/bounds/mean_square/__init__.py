"""The Lyapunov bound on the root mean square error."""

from sa_rl.bounds.mean_square.bound import compute_mean_square_bound, lyapunov_suggestion

__all__ = ["compute_mean_square_bound", "lyapunov_suggestion"]
