"""Run Stable-Baselines3 callbacks on an agent. This module is imported only if one is passed."""

from contextlib import ExitStack
from functools import cached_property
from numbers import Real
from typing import Any

from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.logger import KVWriter, Logger, filter_excluded_keys
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sa_rl.agents.results import AgentResults
from sa_rl.training.trainer import Callback

_STEP_LOCALS = frozenset({"actions", "dones", "infos", "new_obs", "rewards"})


class _HistoryWriter(KVWriter):
    """Writes the scalars that callbacks log to the agent's history and to TensorBoard."""

    def __init__(self, agent: AgentResults) -> None:
        self._agent = agent

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0
    ) -> None:
        metrics = filter_excluded_keys(key_values, key_excluded, "tensorboard")
        numbers = {tag: float(value) for tag, value in metrics.items() if isinstance(value, Real)}
        if numbers:
            self._agent.monitor.add(numbers)


class _AgentAsModel:
    """The agent, with the additional attributes that callbacks expect of `self.model`."""

    def __init__(self, agent: AgentResults) -> None:
        self.agent = agent
        self.logger = Logger(None, [_HistoryWriter(agent)])
        self._resources = ExitStack()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "agent"), name)

    @cached_property
    def env(self) -> VecEnv:
        instance = self._resources.enter_context(self.agent.environment.open_instance())
        return DummyVecEnv([lambda: instance])

    def close_env(self) -> None:
        """Close the instance that `env` created, if any."""
        vars(self).pop("env", None)
        self._resources.close()

    def get_env(self) -> VecEnv:
        return self.env

    def get_vec_normalize_env(self) -> None:
        return None

    def dump_logs(self) -> None:
        self.logger.dump(self.agent.num_timesteps)
        self.agent.monitor.add({})


class _Locals(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if name in _STEP_LOCALS:
            raise KeyError(
                f"locals[{name!r}] does not exist, since steps run in compiled code. Read the "
                "agent through self.model, or wrap the environment to observe each transition."
            )
        raise KeyError(name)


class StableBaselinesCallback(Callback):
    """An adapter that calls an SB3 callback only at its trigger steps, and counts the others."""

    def __init__(self, agent: AgentResults, callback: sb3.BaseCallback) -> None:
        self._agent, self._callback = agent, callback
        self._members = _flatten_callbacks(callback)
        self._model = _AgentAsModel(agent)
        self._counted_to = agent.num_timesteps
        if any(isinstance(member, sb3.StopTrainingOnMaxEpisodes) for member in self._members):
            raise ValueError(
                "StopTrainingOnMaxEpisodes reads every transition, which stays in compiled "
                "code. Use learn(episodes=...) instead."
            )

    def start_training(self, step_count: int | None) -> None:
        now = self._agent.num_timesteps
        end = None if step_count is None else now + step_count
        self._callback.init_callback(self._model)
        self._callback.on_training_start(_Locals(self=self._model, total_timesteps=end), {})
        self._callback.on_rollout_start()

    def get_next_step(self, now: int) -> int | None:
        delays = (_get_call_delay(member, self._counted_to) for member in self._members)
        return min((self._counted_to + each for each in delays if each is not None), default=None)

    def on_pause(self, is_logged: bool) -> bool:
        now, is_running = self._agent.num_timesteps, True
        # With synchronous sweeps, `now` may be past the requested step.
        while (
            is_running
            and (call_step := self.get_next_step(self._counted_to)) is not None
            and call_step <= now
        ):
            self._count_calls(call_step - 1)
            self._counted_to = call_step
            is_running = bool(self._callback.on_step())
        self._count_calls(now)
        if is_logged:
            self._model.logger.dump(now)
        return is_running

    def finish_training(self) -> None:
        self._count_calls(self._agent.num_timesteps)
        self._callback.on_rollout_end()
        self._callback.on_training_end()
        self._model.close_env()
        self._model.logger.dump(self._agent.num_timesteps)

    def _count_calls(self, step: int) -> None:
        for member in self._members:
            member.n_calls += step - self._counted_to
            member.num_timesteps = step
        self._counted_to = step


def _flatten_callbacks(callback: sb3.BaseCallback) -> list[sb3.BaseCallback]:
    """Return `callback` and the nested callbacks that it calls at every step."""
    children = callback.callbacks if isinstance(callback, sb3.CallbackList) else []
    return [callback, *(member for child in children for member in _flatten_callbacks(child))]


def _get_call_delay(callback: sb3.BaseCallback, now: int) -> int | None:
    """Return the steps from `now` until `callback` triggers. A custom `_on_step` always does."""
    callback_class = type(callback)
    method = callback_class._on_step if callback_class.on_step is sb3.BaseCallback.on_step else None
    if method is sb3.CallbackList._on_step:
        return None
    if method is sb3.EveryNTimesteps._on_step:
        return max(int(callback.last_time_trigger + callback.n_steps) - now, 1)
    if method is sb3.EvalCallback._on_step:
        period = int(callback.eval_freq)
    elif method is sb3.CheckpointCallback._on_step:
        period = int(callback.save_freq)
    else:
        return 1
    return period - callback.n_calls % period if period > 0 else None
