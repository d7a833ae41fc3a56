"""The spot check: a statistical test of a model against sampled steps of an environment.

Counts are compared by Chernoff's bound: in n draws with probability p, a frequency at least as far
from p as f has probability at most exp(−n KL(f, p)). A correct model is rejected in fewer than one
of 10⁸ checks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from sa_rl.envs.adapters.probing import ObservedOutcome, RolloutStatistics
from sa_rl.mdp.model import FiniteMDP

_FALSE_POSITIVE_RATE = 1e-9
_REWARD_TOLERANCE = 1e-6  # Environments often return float32.


def find_disagreements(mdp: FiniteMDP, statistics: RolloutStatistics) -> Iterator[str]:
    """Yield a clause for each difference between `mdp` and the sampled steps."""
    by_pair: defaultdict[tuple[int, int], Counter[ObservedOutcome]] = defaultdict(Counter)
    for outcome, count in statistics.outcomes.items():
        by_pair[outcome.state, outcome.action][outcome] = count
    threshold = _compute_threshold(mdp)
    visit_count, mode_count, expected_count, error_count = 0, 0, 0.0, 0
    for (state, action), counts in by_pair.items():
        location = f"in state {mdp.state_labels[state]!r}, action {mdp.action_labels[action]!r}"
        rows, total = _merge_outcomes(mdp.outcomes(state, action)), counts.total()
        row_counts = [0] * len(rows)
        for outcome, count in counts.items():
            row = next(
                (i for i, row in enumerate(rows) if _is_same_outcome(row[1:], outcome[2:])), None
            )
            if row is None:
                error_count += 1
                yield f"{location} {_describe_outcome(mdp, *outcome[2:])}, which P does not list"
                break
            row_counts[row] += count
        else:
            exponents = [
                _compute_chernoff_exponent(n, total, row[0])
                for n, row in zip(row_counts, rows, strict=True)
            ]
            if max(exponents) > threshold:
                error_count += 1
                worst_row = int(np.argmax(exponents))
                yield (
                    f"{location} {_describe_outcome(mdp, *rows[worst_row][1:])} "
                    f"{row_counts[worst_row]:,} times in {total:,}, "
                    f"but P gives that the probability {rows[worst_row][0]:.4g}"
                )
            if len(rows) > 1:
                mode_row = rows.index(max(rows))
                visit_count, mode_count = visit_count + total, mode_count + row_counts[mode_row]
                expected_count += total * rows[mode_row][0]
    # An error that is common to all pairs is detected with fewer samples in their pooled count.
    if (
        visit_count
        and not error_count
        and _compute_chernoff_exponent(mode_count, visit_count, expected_count / visit_count)
        > threshold
    ):
        yield (
            f"the most probable outcome occurred in {mode_count / visit_count:.1%} of "
            f"{visit_count:,} steps, but P gives it {expected_count / visit_count:.1%}"
        )
    yield from find_start_disagreements(mdp, statistics)
    yield from _find_mask_disagreements(mdp, statistics)
    if not statistics.has_consistent_truncation:
        yield "it truncates episodes by a rule other than a fixed time limit"


def _merge_outcomes(
    rows: list[tuple[float, int, float, bool]],
) -> list[tuple[float, int, float, bool]]:
    """Merge consecutive sorted outcomes that sampled steps cannot distinguish."""
    merged = rows[:1]
    for row in rows[1:]:
        if _is_same_outcome(row[1:], merged[-1][1:]):
            merged[-1] = (merged[-1][0] + row[0], *merged[-1][1:])
        else:
            merged.append(row)
    return merged


def _is_same_outcome(first: tuple[int, float, bool], second: tuple[int, float, bool]) -> bool:
    return first[::2] == second[::2] and math.isclose(
        first[1], second[1], rel_tol=_REWARD_TOLERANCE, abs_tol=1e-12
    )


def _describe_outcome(mdp: FiniteMDP, next_state: int, reward: float, terminated: bool) -> str:
    suffix = " and ended the episode" if terminated else ""
    return f"led to state {mdp.state_labels[next_state]!r} with reward {reward:g}{suffix}"


def _compute_chernoff_exponent(count: int, total: int, probability: float) -> float:
    """Return n KL(f, p), the negative logarithm of Chernoff's bound."""
    sides = (count, probability), (total - count, 1 - probability)
    return sum(n * math.log(n / total / p) if p > 0 else math.inf for n, p in sides if n)


def _compute_threshold(mdp: FiniteMDP) -> float:
    return math.log((len(mdp.reward) + mdp.n_states) / _FALSE_POSITIVE_RATE)


def find_start_disagreements(mdp: FiniteMDP, statistics: RolloutStatistics) -> Iterator[str]:
    """Yield a clause if the observed start states contradict `mdp.start`."""
    total, threshold = statistics.starts.total(), _compute_threshold(mdp)
    for state in sorted({*statistics.starts, int(mdp.start.argmax())}):
        if (
            _compute_chernoff_exponent(statistics.starts[state], total, mdp.start[state])
            > threshold
        ):
            yield (
                f"reset returned state {mdp.state_labels[state]!r} "
                f"{statistics.starts[state]:,} times in {total:,}, "
                f"but initial_state_distrib gives it {mdp.start[state]:.4g}"
            )
            return


def _find_mask_disagreements(mdp: FiniteMDP, statistics: RolloutStatistics) -> Iterator[str]:
    for state, mask in statistics.masks.items():
        label = mdp.state_labels[state]
        if state in statistics.varying_mask_states:
            yield f"its action mask in state {label!r} changes from one visit to the next"
        elif (mask != mdp.legal[state]).any():
            action = int(np.argmax(mask != mdp.legal[state]))
            yield (
                f"its action mask {'allows' if mask[action] else 'forbids'} action "
                f"{mdp.action_labels[action]!r} in state {label!r}, for which P lists "
                f"{'no ' if mask[action] else ''}outcomes"
            )
    for state in statistics.dead_end_states:
        yield f"an episode continues in state {mdp.state_labels[state]!r} with no legal action"
