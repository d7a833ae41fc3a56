"""`check_algorithm`: build the agents on which `sa_rl.analysis.checker` tests an algorithm."""

from dataclasses import replace
from typing import Any

from sa_rl.agents.agent import Agent
from sa_rl.analysis.checker import CheckReport, check_agents
from sa_rl.envs.builtin.garnets import garnet
from sa_rl.mdp.model import FiniteMDP
from sa_rl.training.algorithm import Algorithm


def check_algorithm(subject: Agent | Algorithm, env: Any = None, **options: Any) -> CheckReport:
    """Test an algorithm's sampled updates against its mean operator and its constants.

    Args:
        subject: An agent on a small model, which is not modified, or an `Algorithm` instance.
        env: The environment for an `Algorithm`. By default it is checked on a small continuing
            problem and, if it is discounted, on an episodic one.
        **options: Keywords of `Agent` for an `Algorithm`. `gamma` defaults to 0.9.

    Returns:
        The checks that passed, and the reason for each check that was skipped.

    Raises:
        CheckError: If the update contradicts the operator.
        TypeError: If `subject` has another type, or is an agent and `env` or `options` is passed.
        ValueError: If the agent is federated, or has more than 128 coordinates.
    """
    if isinstance(subject, Algorithm):
        options = {"gamma": 0.9} | options if subject.discounted else options
        envs = _build_test_problems(subject.discounted) if env is None else [env]
        return check_agents([Agent(problem, subject, **options) for problem in envs])
    if not isinstance(subject, Agent):
        raise TypeError(
            f"subject must be an agent or an instance of an Algorithm, got {subject!r}."
        )
    if env is not None or options:
        raise TypeError(
            "env and options apply only to an Algorithm, but subject is an agent. Omit them, got "
            f"env={env!r} and options {sorted(options)}."
        )
    return check_agents([subject])


def _build_test_problems(include_episodic: bool) -> list[FiniteMDP]:
    continuing = garnet(5, 2, 3, seed=0)
    episodic = replace(continuing, terminated=continuing.next_state == 4, time_limit=6)
    return [continuing, episodic] if include_episodic else [continuing]
