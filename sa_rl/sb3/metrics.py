"""Evaluate a Stable-Baselines3 model exactly on the MDP of its environment."""

from functools import cached_property
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.mdp.planning import Solution, solve
from sa_rl.mdp.policies import build_policy_table
from sa_rl.mdp.predictors import (
    get_model_index,
    make_state_encoder,
    predict_actions,
    split_into_batches,
)
from sa_rl.monitoring.metrics import ExactReturns
from sa_rl.sa.operator import NotApplicable
from sa_rl.sb3.environments import inspect_environment
from sa_rl.tracking import tags
from sa_rl.tracking.history import Row


class ExactMetrics:
    """Computes the exact metrics of one model during training. The MDP is solved once."""

    def __init__(self, model: Any, env: Any) -> None:
        environment = inspect_environment(env)
        if environment.model is None:
            raise ValueError(
                f"Exact metrics need a model of {environment.name}, and there is none, because "
                f"{environment.live_reason}. Pass a FiniteMDP as env, or use EvalCallback."
            )
        self._model, self._mdp = model, environment.model
        self._observations = environment.require_observations()
        self._encode_states = make_state_encoder(model, self._observations)
        self._actions = get_model_index(model, "action_space", environment.actions)
        self._returns = ExactReturns(self._mdp, model.gamma)

    @cached_property
    def _optimal_solution(self) -> Solution:
        return solve(self._mdp, self._model.gamma)

    def __call__(self) -> Row:
        mdp = self._mdp
        actions = predict_actions(self._model, mdp.legal, self._observations, self._actions)
        is_illegal = mdp.can_act & ~mdp.legal[np.arange(mdp.n_states), actions]
        if (is_illegal & mdp.reachable).any():
            state = int(np.argmax(is_illegal & mdp.reachable))
            raise NotApplicable(
                f"The policy takes {mdp.names.format_pair(state, actions[state])}, which is "
                "illegal. "
                "Use an algorithm that supports action masks, such as MaskablePPO."
            )
        # Actions in unreachable states do not affect the return.
        policy = build_policy_table(
            np.where(is_illegal, mdp.legal.argmax(axis=1), actions), mdp.legal
        )
        row = {
            tags.RETURN: float(self._returns(policy[None])[0]),
            tags.OPTIMAL_RETURN: self._optimal_solution.start_value,
        }
        if hasattr(self._model, "q_net"):
            legal, optimal_q = mdp.legal[mdp.reachable], self._optimal_solution.q[mdp.reachable]
            row[tags.TRUE_ERROR] = float(
                np.abs(self._predict_q_values()[legal] - optimal_q[legal]).max()
            )
        return row

    def _predict_q_values(self) -> Floats:
        """Return the network's action values in the reachable non-terminal states."""
        import torch

        states = np.flatnonzero(self._mdp.reachable)
        batch_values = []
        with torch.no_grad():
            for batch in split_into_batches(states, self._mdp.n_states):
                observations, _ = self._model.policy.obs_to_tensor(self._encode_states(batch))
                batch_values.append(self._model.q_net(observations).cpu().numpy())
        return np.concatenate(batch_values).astype(np.float64)


def exact_metrics(model: Any, env: Any) -> Row:
    """Evaluate the deterministic policy of `model` exactly, at the model's own `gamma`.

    Args:
        model: A Stable-Baselines3 model.
        env: Anything that an agent accepts as its environment. An instance is never stepped.

    Returns:
        A dict with "policy/return" and "policy/optimal_return". For a DQN, "error/true" is the
        sup-norm distance to Q* over the reachable non-terminal states.

    Raises:
        ValueError: If `env` has no model, or its spaces differ from those of `model`.
        NotApplicable: If the policy takes an illegal action in a reachable state.
    """
    return ExactMetrics(model, env)()
