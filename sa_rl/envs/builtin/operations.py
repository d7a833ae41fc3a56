"""Continuing problems from operations research."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.envs.builtin.assembly import assemble_mdp, create_state_indices
from sa_rl.mdp.limits import validate_model_size
from sa_rl.mdp.model import FiniteMDP

PRIORITIES = (1.0, 2.0, 4.0, 8.0)


def forest(
    n_states: int = 3, wait_reward: float = 4.0, cut_reward: float = 2.0, fire: float = 0.1
) -> FiniteMDP:
    """Build the forest management problem: let a stand of trees age, or cut it.

    The state is the age of the stand, and episodes start at age 0. Cutting has the reward 0 at age
    0, and 1 at every other age but the oldest.

    Args:
        n_states: The number of ages.
        wait_reward: The reward for waiting at the oldest age.
        cut_reward: The reward for cutting at the oldest age.
        fire: The probability that a fire resets the age to 0 while waiting.

    Returns:
        The continuing model.

    Raises:
        ValueError: If `n_states` is less than 2, or `fire` is outside [0, 1].
    """
    age = create_state_indices(n_states, minimum=2, n_actions=2)
    fire, is_oldest = validate_range("fire", fire, 0, 1), age == age[-1]
    outcomes = [
        (age, 0, 1 - fire, age + 1 - is_oldest, wait_reward * is_oldest, False),
        (age, 0, fire, 0, wait_reward * is_oldest, False),
        (age, 1, 1.0, 0, np.where(is_oldest, cut_reward, age > 0), False),
    ]
    return assemble_mdp(outcomes, start=0, action_labels=["wait", "cut"])


def machine_replacement(n_states: int = 10, wear: float = 0.8) -> FiniteMDP:
    """Build the machine replacement problem: run an aging machine, or repair it.

    The machine starts new. A step into the last age, where it is broken, costs 20. The action
    "repair" leads to a short repair (cost 2) with probability 0.6 and to a long repair (cost 10)
    with probability 0.1; otherwise the machine ages.

    Args:
        n_states: The number of states. The last two are the long and the short repair.
        wear: The probability that a running machine ages in one step.

    Returns:
        The continuing model.

    Raises:
        ValueError: If `n_states` is less than 4, or `wear` is outside [0, 1].
    """
    age = create_state_indices(n_states, minimum=4, n_actions=2)[:-2]
    wear, broken_age = validate_range("wear", wear, 0, 1), age[-1]
    next_age, long_repair, short_repair = (
        np.minimum(age + 1, broken_age),
        broken_age + 1,
        broken_age + 2,
    )
    cost = np.concatenate((20.0 * (age == broken_age), [10.0, 2.0]))
    outcomes = [
        (age, 0, wear, next_age),
        (age, 0, 1 - wear, age),
        (age, 1, 0.3, next_age),
        (age, 1, 0.6, short_repair),
        (age, 1, 0.1, long_repair),
        (long_repair, 0, 1.0, long_repair),
        (long_repair, 1, 0.6, short_repair),
        (long_repair, 1, 0.4, long_repair),
        (short_repair, 0, 0.8, 0),
        (short_repair, 0, 0.2, short_repair),
        (short_repair, 1, 1.0, short_repair),
    ]
    return assemble_mdp(
        [(*group, 0 - cost[group[-1]], False) for group in outcomes],
        start=0,
        state_labels=[*(f"age {index}" for index in age), "long repair", "short repair"],
        action_labels=["run", "repair"],
    )


def access_control(
    n_servers: int = 10, priorities: Sequence[float] = PRIORITIES, release: float = 0.06
) -> FiniteMDP:
    """Build the access control problem: accept or reject the next customer in a queue.

    A state is (number of free servers, priority of the next customer), and all servers start free.
    With no free server, accepting is the same as rejecting.

    Args:
        n_servers: The number of servers.
        priorities: The rewards for accepting each class of customer. Classes are equally likely.
        release: The probability that a busy server becomes free after each decision.

    Returns:
        The continuing model.

    Raises:
        ValueError: If `n_servers` is not positive, `priorities` is empty, or `release` is outside
            [0, 1].
    """
    from scipy.special import gammaln, xlog1py, xlogy

    n_servers, release = (
        validate_integer("n_servers", n_servers),
        validate_range("release", release, 0, 1),
    )
    n_classes = validate_integer("The number of priorities", len(priorities))
    n_states = (n_servers + 1) * n_classes
    validate_model_size(n_states, 2, n_states * (n_states + 2 * n_classes))
    customer, next_customer = np.arange(n_classes)[:, None, None], np.arange(n_classes)[:, None]
    outcomes = []
    for free_count, accept in product(range(n_servers + 1), (0, 1)):
        served_count = accept * (free_count > 0)
        busy_count = n_servers - free_count + served_count
        freed_count = np.arange(busy_count + 1)
        log_binomial = (
            gammaln(busy_count + 1)
            - gammaln(freed_count + 1)
            - gammaln(busy_count - freed_count + 1)
        )
        probability = np.exp(
            log_binomial + xlogy(freed_count, release) + xlog1py(busy_count - freed_count, -release)
        )
        next_state = (free_count - served_count + freed_count) * n_classes + next_customer
        reward = served_count * np.asarray(priorities)[customer]
        outcomes.append(
            (
                free_count * n_classes + customer,
                accept,
                probability / n_classes,
                next_state,
                reward,
                False,
            )
        )
    return assemble_mdp(
        outcomes,
        start=(np.arange(n_states) >= n_servers * n_classes) / n_classes,
        state_labels=list(product(range(n_servers + 1), priorities)),
        action_labels=["reject", "accept"],
    )
