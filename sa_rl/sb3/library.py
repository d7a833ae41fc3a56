"""Import Stable-Baselines3, which is an optional dependency."""

from typing import Any


def import_stable_baselines3() -> Any:
    """Return the `stable_baselines3` module, or raise an error that says how to install it."""
    try:
        import stable_baselines3
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'sa_rl.sb3 requires the module {error.name}. Run pip install "sa-rl[sb3]"',
            name=error.name,
        ) from error
    return stable_baselines3
