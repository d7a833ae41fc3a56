"""Restrict a task to the state-action pairs that a dataset contains."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from sa_rl._jit.trees import is_stacked, map_leaves, share_array
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.loop.inner_loop import Learner
from sa_rl.engine.loop.learners import Learners
from sa_rl.training.algorithm import Algorithm, Task


def build_action_mask(is_logged: Bools, legal: Bools) -> Bools:
    """Return the actions available in each state.

    These are its actions in `is_logged`, or else the `legal` actions observed in another state, or
    else all legal actions.
    """
    mask = is_logged & legal
    for fallback in legal & is_logged.any(axis=0), legal:
        mask = np.where(mask.any(axis=1, keepdims=True), mask, fallback)
    return mask


def normalize_rows(weights: Floats | Ints | Bools) -> Floats:
    """Return `weights` scaled so that each row sums to 1. A row of zeros is unchanged."""
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def renormalize_policy(policy: Floats, mask: Bools) -> Floats:
    """Return `policy` conditioned on `mask`, or uniform on it where `policy` has no mass there."""
    weights = policy * mask
    return normalize_rows(np.where(weights.any(axis=-1, keepdims=True), weights, mask))


def restrict_task(task: Task, is_logged: Bools) -> Task:
    """Return `task` with only the actions in the mask `is_logged`, in each state that has one."""
    mask = build_action_mask(is_logged, task.legal)
    policy = task.policy
    if policy is not None:
        has_data = is_logged.any(axis=1, keepdims=True)
        keeps_row = ~has_data & (not task.linear)  # Its values are not learned from the dataset.
        policy = share_array(np.where(keeps_row, policy, renormalize_policy(policy, mask)))
    restricted = replace(task, legal=share_array(mask), policy=policy)
    if task.model is not None and "chain" in vars(task):
        vars(restricted)["chain"] = task.chain
    return restricted


def build_penalty(task: Task, algorithm: Algorithm) -> Floats | None:
    """Return the `Estimate.penalty` that excludes the illegal actions of `task` from a maximum."""
    if not algorithm.estimates_action_values or task.legal.all():
        return None
    return share_array(np.where(task.legal, 0.0, -np.inf).ravel())


def restrict_learners(
    learners: Learners, algorithm: Algorithm, task: Task, template: Any
) -> Learners:
    """Return learners that update the same arrays as `learners`, but follow the rule of `task`.

    `template` is the initial `Estimate` of one learner.
    """
    if task.policy is None:
        template = template._replace(penalty=build_penalty(task, algorithm))
    rule, state = algorithm.rule(task, template), learners.state
    restricted = copy.copy(learners)
    if (template.penalty is None) != (state.estimate.penalty is None):
        restricted._batch_loop = None  # A penalty changes the compiled type.
    restricted.state = map_leaves(
        lambda current, new: current if is_stacked(current) else new,
        state,
        Learner(rule.params, template, rule.memory, state.progress),
    )
    return restricted
