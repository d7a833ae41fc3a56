"""Finite MDPs: the model, its file formats, policies, exact solvers and the sampling chain."""
