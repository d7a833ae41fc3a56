"""The certificate of a run: its preconditions, the states that it covers and its target."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl._util.validation import validate_integer
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.outcomes import Labels, resolve_start_distribution
from sa_rl.mdp.policies import build_policy_table
from sa_rl.sa.operator import NotApplicable
from sa_rl.training.algorithm import Algorithm
from sa_rl.training.estimate_reader import EstimateReader
from sa_rl.training.resolution import ResolvedConfig, validate_reward_range
from sa_rl.training.run_state import RunState

if TYPE_CHECKING:
    from sa_rl.bounds.certificate import Assumptions, Certificate, PolicyCertificate


def is_robust(algorithm: Algorithm) -> bool:
    """Return whether `algorithm` learns worst-case values over an uncertainty set."""
    return getattr(algorithm, "uncertainty", None) is not None


def get_certificate_unavailable_reason(resolved: ResolvedConfig) -> str | None:
    """Return why no samples could certify this algorithm on this environment, or None."""
    reason, config = _get_certificate_unavailable_reason(resolved), resolved.config
    if reason is None and config.has_unbounded_sum and config.value_range is None:
        return "certify() requires gamma < 1, value_range= or horizon=, got gamma=1.0."
    return reason


def _get_certificate_unavailable_reason(resolved: ResolvedConfig) -> str | None:
    if not resolved.algorithm.discounted:
        return "certify() requires discounted values with gamma < 1, got average reward."
    if resolved.environment.observations is None:
        space = resolved.environment.observation_space
        return f"certify() requires a finite space that fits in a table, got {space}."
    return resolved.environment.hidden_state_reason


def build_assumptions(
    resolved: ResolvedConfig,
    run_state: RunState,
    reward_range: tuple[float, float] | None = None,
    value_range: tuple[float, float] | None = None,
) -> Assumptions:
    """Return the certificate assumptions, overridden by `reward_range` and `value_range`.

    Raises:
        NotApplicable: If the agent can have no certificate.
        ValueError: If a range is invalid.
    """
    from sa_rl.bounds.certificate import Assumptions

    task, config, model = resolved.tasks[0], resolved.config, resolved.tasks[0].model
    if reason := _get_certificate_unavailable_reason(resolved):
        raise NotApplicable(reason)
    if not run_state.counts.certified_run_count:
        raise NotApplicable(
            "certify() requires transition counts, but certified_runs is 0. Create the agent "
            "with certified_runs >= 1, and federate it without an executor."
        )
    if run_state.dataset.is_selected_by_outcome:
        raise NotApplicable(
            "A certificate requires rows that are not selected by their outcome, but the dataset "
            "has no next_states, so the last row of an episode was kept only if it terminated. "
            "Include next_states."
        )
    has_mismatch = run_state.validity.model_mismatch_reason is not None
    is_exact = model is not None and not model.estimated
    assumptions = Assumptions(
        legal=task.legal,
        gamma=task.gamma,
        reward_range=task.reward_range if reward_range is None else reward_range,
        value_range=task.value_range if value_range is None else value_range,
        continuing=config.continuing
        or (model is not None and is_exact and not model.terminated.any()),
        horizon=config.horizon,
        # The episodes of a dataset may start in any state.
        possible=None if model is None or has_mismatch else model.reachable,
        uncertainty=getattr(resolved.algorithm, "uncertainty", None),
        model=model if is_exact or not has_mismatch else None,
        names=resolved.environment.names,
    )
    validate_reward_range(assumptions.reward_range, model)
    return assumptions


def certify_run(
    resolved: ResolvedConfig,
    run_state: RunState,
    reader: EstimateReader,
    assumptions: Assumptions,
    delta: float,
    run: int,
) -> Certificate:
    """Return the certificate of `run`. `Agent.certify` documents the parameters."""
    from sa_rl.bounds.certificate import certify

    _validate_run(run_state, run)
    values = reader.compute_values(slice(run, run + 1))[0]
    certificate = certify(
        run_state.counts.get_counts(run),
        values,
        delta=delta,
        policy=resolved.tasks[0].policy,
        reachable=compute_reachable_states(resolved),
        action_scores=run_state.dataset.mask_values(values) if values.ndim > 1 else None,
        **{each.name: getattr(assumptions, each.name) for each in dataclasses.fields(assumptions)},
    )
    target = certificate.target + _describe_source(resolved, run_state, run)
    return dataclasses.replace(certificate, target=target)


def certify_run_policy(
    resolved: ResolvedConfig,
    run_state: RunState,
    reader: EstimateReader,
    assumptions: Assumptions,
    delta: float,
    run: int,
    policy: Any,
    start: Any,
) -> PolicyCertificate:
    """Return the policy certificate of `run`. `Agent.certify_policy` documents the parameters."""
    from sa_rl.bounds.certificate import certify_policy

    _validate_run(run_state, run)
    model, start_counts, qualifier = resolved.environment.model, None, ""
    if start is not None:
        start = _resolve_start(resolved, assumptions, start)
    elif model is not None:
        start = model.start
        if resolved.environment.has_probed_start:
            qualifier = " (assuming the start distribution of the probed resets)"
    else:
        start_counts = run_state.counts.start_counts[run]
        # The episodes of a dataset need not start as the environment's do, so they are not pooled.
        if not start_counts.any() and run_state.dataset.start_counts is not None:
            start_counts = run_state.dataset.start_counts
            qualifier = " from the start states of the dataset's episodes"
    values = reader.compute_values(slice(run, run + 1))[0]
    certificate = certify_policy(
        run_state.counts.get_counts(run),
        assumptions,
        start_counts=start_counts,
        start_distribution=start,
        delta=delta,
        policy=None if policy is None else _tabulate_policy(resolved, policy),
        action_scores=run_state.dataset.mask_values(values) if values.ndim > 1 else None,
    )
    target = certificate.target + qualifier + _describe_source(resolved, run_state, run)
    return dataclasses.replace(certificate, target=target)


def _resolve_start(resolved: ResolvedConfig, assumptions: Assumptions, start: Any) -> Floats:
    can_act, names = assumptions.legal.any(axis=1), resolved.environment.names
    indices = Labels(*map(range, assumptions.legal.shape))
    distribution = resolve_start_distribution(start, can_act, ~can_act, indices)
    if (is_excluded := (distribution > 0) & can_act & ~assumptions.usable.any(axis=1)).any():
        raise ValueError(
            f"start includes {names.format_state(int(is_excluded.argmax()))}, in which no episode "
            "of the model acts. Pass reachable states."
        )
    return distribution


def _tabulate_policy(resolved: ResolvedConfig, policy: Any) -> Floats:
    from sa_rl.mdp.solvers.finite_horizon import build_period_policy

    environment, legal, horizon = (
        resolved.environment,
        resolved.tasks[0].legal,
        resolved.config.horizon,
    )
    tabulate = partial(
        build_policy_table,
        legal=legal,
        observations=environment.observations,
        actions=environment.actions,
        names=environment.names,
    )
    return (
        tabulate(policy)
        if horizon is None
        else build_period_policy(policy, legal, horizon, tabulate)
    )


def _validate_run(run_state: RunState, run: int) -> None:
    run_count = run_state.counts.certified_run_count
    if validate_integer("run", run, 0) >= run_count:
        raise ValueError(
            f"run must be less than certified_runs={run_count}, got run={run}. "
            "Create the agent with more certified_runs."
        )


def _describe_source(resolved: ResolvedConfig, run_state: RunState, run: int) -> str:
    """Return the qualifier of a certificate's target, if the samples came from a substitute."""
    environment, text = resolved.environment, ""
    if environment.samples_from_table and run_state.counts.outcome_counts[run].any():
        text += " of the environment's table P (sampled in place of its step method)"
    if environment.model is not None and environment.model.estimated:
        text += " of the estimated model (which need not be the real environment)"
    return text


def compute_reachable_states(resolved: ResolvedConfig) -> Bools | None:
    """Return the (S,) mask of states that a certificate must cover, or None without a model.

    In control these are the states that any policy reaches. In prediction they are those that the
    actions of the target policy and of the behaviors reach.
    """
    model, policy = resolved.environment.model, resolved.tasks[0].policy
    if model is None:
        return None
    if policy is None:
        return model.reachable
    support = _get_behavior_support(resolved, model) | (policy > 0)
    if support[model.legal].all():
        return model.reachable
    return np.isfinite(model.compute_start_distances(support))


def require_attainable_error(
    resolved: ResolvedConfig, certificate: Certificate, error: float
) -> None:
    """Check that no covered entry keeps the certified error above `error` for lack of samples.

    Raises:
        NotApplicable: If the model shows that the behavior never samples such an entry.
    """
    model = resolved.tasks[0].model  # Its time_limit includes the agent's restart limit.
    if model is None:
        return
    support = _get_behavior_support(resolved, model)
    distance = model.compute_start_distances(support)
    is_visited = distance < (model.time_limit or np.inf)
    if certificate.lower.ndim > 1:
        is_unsampled = (certificate.covered[:, None] & model.legal) & ~(
            is_visited[:, None] & support
        )
    else:
        is_unsampled = certificate.covered & ~is_visited
    widths = certificate.upper[..., is_unsampled] - certificate.lower[..., is_unsampled]
    min_errors = np.atleast_2d(widths).max(axis=0) / 2
    if min_errors.max(initial=0.0) <= error:
        return
    index = np.argwhere(is_unsampled)[min_errors.argmax()].tolist()
    entry = model.names.format_pair(*index) if len(index) == 2 else model.names.format_state(*index)
    if np.isfinite(distance[index[0]]) and not is_visited[index[0]]:
        cause = f"episodes are truncated after {model.time_limit} steps, before they sample {entry}"
        remedy = "Use a longer time limit"
    else:
        cause = f"the behavior never samples {entry}"
        remedy = "Use a behavior policy that takes every legal action"
    raise NotApplicable(
        f"until_certified={error:g} cannot be reached: {cause}, so the certified error stays at or "
        f"above {min_errors.max():.4g}. {remedy}, or pass total_timesteps."
    )


def _get_behavior_support(resolved: ResolvedConfig, model: FiniteMDP) -> Bools:
    """Return the (S, A) mask of the actions that some agent may take."""
    support = np.zeros_like(model.legal)
    for task in dict.fromkeys(resolved.tasks):
        support |= model.legal if task.behavior is None else task.behavior > 0
    return support
