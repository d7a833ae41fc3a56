"""Federated learning: agents that learn from their own samples and periodically average."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from sa_rl._util.validation import validate_choice, validate_integer
from sa_rl.agents.agent import Agent
from sa_rl.mdp.policies import EpsilonGreedy, Optimistic, Softmax
from sa_rl.training.config import FederationConfig, copy_settings
from sa_rl.training.runners.base import Runner

MAX_AGENT_COUNT = 100_000


class Federated(Agent):
    """Runs `n_agents` copies of an untrained `agent` in each run. Its values are their average.

    Steps are counted for each agent, so a run draws `n_agents` times as many samples.

    Args:
        agent: Provides the environment, the algorithm and all other settings.
        n_agents: The number of agents; by default the length of `behaviors` or `envs`.
        sync_every: The number of updates that each agent makes between two averages.
        behaviors: A behavior policy for each agent. Together they must cover the learned entries.
        averaging: "equal", or "importance", which favors the agents that visited an entry most.
        envs: A live instance or a factory of the environment for each agent.
        executor: Runs each agent on a worker: a `concurrent.futures.Executor`, a Dask client,
            or one executor for each agent. The results are bitwise the same as without one.

    Raises:
        TypeError: If `agent` is not a single agent.
        ValueError: If `agent` has learned or cannot be federated, or the lengths disagree.
    """

    executor: Any = None

    def __init__(
        self,
        agent: Agent,
        n_agents: int | None = None,
        sync_every: int = 100,
        behaviors: Sequence[Any] | None = None,
        averaging: str = "equal",
        *,
        envs: Sequence[Any] | None = None,
        executor: Any = None,
    ) -> None:
        _validate_wrapped_agent(agent)
        sequences = {"behaviors": behaviors, "envs": envs}
        sequences["executor"] = executor if isinstance(executor, Sequence) else None
        lengths = {name: len(items) for name, items in sequences.items() if items is not None}
        federation = FederationConfig(
            _resolve_agent_count(n_agents, lengths),
            validate_integer("sync_every", sync_every),
            validate_choice("averaging", averaging, ["equal", "importance"]),
            None if behaviors is None else _validate_behaviors(behaviors),
            None if envs is None else tuple(envs),
        )
        name, environment = f"Federated {agent.name}", agent.environment
        config = dataclasses.replace(agent.config, name=name, federation=federation)
        if executor is not None:  # The samples stay on the workers, so they cannot be certified.
            config = dataclasses.replace(config, certified_runs=0)
            if isinstance((federation.behaviors or [config.behavior])[0], Optimistic):
                raise ValueError(
                    "behavior=Optimistic() plans from the samples of all agents, which an executor "
                    "keeps on its workers. Omit executor=, or use another behavior."
                )
        if envs is not None:
            reason = "each agent has its own instance"
            environment = dataclasses.replace(environment, is_live=True, live_reason=reason)
        self.executor = executor
        self._initialize_components(config, environment, agent.threads)

    @property
    def n_agents(self) -> int:
        """The number of agents in each run."""
        return self.config.federation.n_agents

    def _create_runner(self) -> Runner:
        if self.executor is None:
            return super()._create_runner()
        from sa_rl.training.runners.remote import RemoteRunner

        return RemoteRunner(self.resolved, self.run_state, self.executor)


def _validate_wrapped_agent(agent: Any) -> None:
    if not isinstance(agent, Agent) or isinstance(agent, Federated):
        raise TypeError(f"agent must be a single agent, such as QLearning(env), got {agent!r}.")
    if not agent.algorithm.supports_federation:
        raise ValueError(
            f"{agent.name} keeps state that averaging would invalidate, so it cannot be federated. "
            "Use a TD or Q-learning agent. A robust one requires Contamination."
        )
    if agent.num_timesteps:
        raise ValueError(
            f"{agent!r} has already learned. To start from its estimate, wrap "
            "agent.variant(initial=agent.values), or initial=agent.weights for a linear agent."
        )


def _resolve_agent_count(n_agents: int | None, lengths: dict[str, int]) -> int:
    if n_agents is None and not lengths:
        raise ValueError("Federated requires n_agents, behaviors or envs.")
    count = validate_integer(
        "n_agents", next(iter(lengths.values())) if n_agents is None else n_agents
    )
    if count > MAX_AGENT_COUNT:
        raise ValueError(f"n_agents must be at most {MAX_AGENT_COUNT:,}, got {count:,}.")
    for name, length in lengths.items():
        if length != count:
            raise ValueError(
                f"The number of agents is {count}, but {name} has {length} items. Pass one item "
                "for each agent."
            )
    return count


def _validate_behaviors(behaviors: Sequence[Any]) -> tuple[Any, ...]:
    rule_types = EpsilonGreedy | Softmax | Optimistic
    rules = {each if isinstance(each, rule_types) else None for each in behaviors}
    if len(rules) > 1:
        raise ValueError(
            "behaviors must all be fixed policies, or all the same EpsilonGreedy or Softmax or "
            f"Optimistic, got the types {[type(each).__name__ for each in behaviors]}."
        )
    return copy_settings(list(behaviors))
