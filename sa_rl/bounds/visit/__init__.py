"""The high-probability bound for tables, from each entry's visits."""

from sa_rl.bounds.visit.bound import compute_visit_bound, suggest_visit_stepsize

__all__ = ["compute_visit_bound", "suggest_visit_stepsize"]
