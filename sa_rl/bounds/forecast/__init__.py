"""The forecast of the error, which is an estimate and not a bound."""

from sa_rl.bounds.forecast.estimator import Forecast, get_forecast_caveat, suggest_forecast_stepsize

__all__ = ["Forecast", "get_forecast_caveat", "suggest_forecast_stepsize"]
