"""Query objects with a `predict` method, such as Stable-Baselines3's models, as policies.

A model may have been trained on `sa_rl.sb3.training_env`, which re-encodes observations and
actions. The spaces that the model declares determine the encoding.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sa_rl._util.types import Bools, Ints
from sa_rl.mdp.action_masks import encode_component_masks
from sa_rl.mdp.limits import TooLarge
from sa_rl.mdp.spaces import NotFinite, SpaceIndex, index_space

_MAX_BATCH_ENTRIES = 2**24


def split_into_batches(states: Ints, n_states: int) -> list[Ints]:
    """Split `states` into batches whose one-hot encoding, of width `n_states`, fits in memory."""
    length = max(1, _MAX_BATCH_ENTRIES // n_states)
    return np.split(states, range(length, len(states), length))


def get_model_index(model: Any, attribute: str, index: SpaceIndex) -> SpaceIndex:
    """Return the index of a model's space, numbered like the environment's.

    Args:
        model: An object with a `predict` method.
        attribute: "observation_space" or "action_space".
        index: The index of the environment's space. It is returned if `model` declares no space.

    Raises:
        ValueError: If the model's space is neither the environment's nor its indices.
    """
    model_space = getattr(model, attribute, None)
    if model_space is None or model_space == index.space:
        return index
    if isinstance(model_space, spaces.Discrete) and model_space.n == index.size:
        if model_space.start == 0:
            return index_space(model_space)
        if model_space.start == getattr(index.space, "start", None):  # Only dtype differs.
            return index
    raise _build_space_error(attribute, model_space, index.space)


def make_state_encoder(model: Any, observations: SpaceIndex) -> Callable[[Ints], Any]:
    """Return a function from state indices to a batch of observations in the model's space.

    Raises:
        ValueError: If the model was trained on another observation space.
    """
    space = observations.space
    if _is_flattened(getattr(model, "observation_space", None), space):
        return lambda states: np.array(
            [spaces.flatten(space, observations.get_element(state)) for state in states]
        )
    return get_model_index(model, "observation_space", observations).get_elements


def make_predictor(
    model: Any, observation_space: spaces.Space[Any], actions: SpaceIndex
) -> Callable[[Any, Bools], int]:
    """Return a function from an observation and its action mask to the model's action index.

    Args:
        model: An object with a `predict` method, which is queried deterministically.
        observation_space: The environment's observation space, which need not be finite.
        actions: The index of the environment's action space.

    Raises:
        ValueError: If the model was trained on other spaces.
    """
    model_actions = get_model_index(model, "action_space", actions)
    encode = _build_observation_encoder(model, observation_space)
    predict = _bind_predict(model, model_actions)
    return lambda observation, legal: model_actions.index(predict(encode(observation), legal))


def predict_actions(
    model: Any, legal: Bools, observations: SpaceIndex | None, actions: SpaceIndex | None
) -> Ints:
    """Return the index of the model's deterministic action in each state.

    Args:
        model: An object with a `predict` method.
        legal: The (S, A) action mask. States with no legal action get action 0.
        observations: The index of the environment's observations; by default the model's.
        actions: The index of the environment's actions; by default the model's.

    Raises:
        ValueError: If the model was trained on other spaces.
    """
    n_states, n_actions = legal.shape
    model_space = getattr(model, "observation_space", None)
    observations = observations or index_space(model_space or spaces.Discrete(n_states))
    actions = actions or index_space(
        getattr(model, "action_space", None) or spaces.Discrete(n_actions)
    )
    if observations.size != n_states:
        raise _build_space_error("observation_space", model_space, spaces.Discrete(n_states))
    if actions.size != n_actions:
        raise _build_space_error("action_space", actions.space, spaces.Discrete(n_actions))
    action_indices = np.zeros(n_states, dtype=np.int64)
    states = np.flatnonzero(legal.any(axis=1))
    # Only a model that declares its space is assumed to accept batches.
    if model_space is None:
        predict_index = make_predictor(model, observations.space, actions)
        for state in states.tolist():
            action_indices[state] = predict_index(observations.get_element(state), legal[state])
        return action_indices
    encode_states = make_state_encoder(model, observations)
    model_actions = get_model_index(model, "action_space", actions)
    predict = _bind_predict(model, model_actions)
    for batch in split_into_batches(states, n_states):
        predictions = predict(encode_states(batch), legal[batch])
        action_indices[batch] = model_actions.get_indices(predictions)
    return action_indices


def _bind_predict(model: Any, model_actions: SpaceIndex) -> Callable[[Any, Bools], Any]:
    """Return `model.predict` as a function of (observation, mask), in the model's spaces."""
    parameters = inspect.signature(model.predict).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    options = {"deterministic": True} if has_kwargs or "deterministic" in parameters else {}
    # sb3-contrib takes a mask for each component of these spaces.
    uses_component_masks = "action_masks" in parameters and isinstance(
        getattr(model, "action_space", None), spaces.MultiDiscrete | spaces.MultiBinary
    )
    action_is_tuple = isinstance(model_actions.space, spaces.Tuple | spaces.OneOf)

    def predict(observation: Any, legal: Bools) -> Any:
        if uses_component_masks:
            legal = encode_component_masks(legal, model_actions)
        masks = {"action_masks": legal} if "action_masks" in parameters else {}
        result = model.predict(observation, **options, **masks)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair and (result[1] is None or not action_is_tuple):
            return result[0]
        return result

    return predict


def _build_observation_encoder(model: Any, space: spaces.Space[Any]) -> Callable[[Any], Any]:
    model_space = getattr(model, "observation_space", None)
    if _is_flattened(model_space, space):
        return lambda observation: spaces.flatten(space, observation)
    if not isinstance(model_space, spaces.Discrete) or model_space == space:
        return lambda observation: observation
    try:
        observations = index_space(space)
    except NotFinite, TooLarge:
        raise _build_space_error("observation_space", model_space, space) from None
    model_observations = get_model_index(model, "observation_space", observations)
    return lambda observation: model_observations.get_element(observations.index(observation))


def _is_flattened(model_space: Any, space: spaces.Space[Any]) -> bool:
    return (
        isinstance(model_space, spaces.Box)
        and not isinstance(space, spaces.Box)
        and model_space == spaces.flatten_space(space)
    )


def _build_space_error(attribute: str, model_space: Any, expected_space: Any) -> ValueError:
    return ValueError(
        f"The policy was trained on the {attribute.removesuffix('_space')}s {model_space}, but "
        f"this problem's {attribute} is {expected_space}. Pass the environment that it trains on."
    )
