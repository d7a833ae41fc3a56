from .baselines import BASELINES as BASELINES
from .baselines import baseline_runs as baseline_runs
from .baselines import check_baseline as check_baseline
from .baselines import summarize_runs as summarize_runs
from .baselines import train_baseline as train_baseline
from .callback import ExactMetricsCallback as ExactMetricsCallback
from .environments import training_env as training_env
from .metrics import exact_metrics as exact_metrics
