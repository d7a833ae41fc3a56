from .affine import AffineOperator as AffineOperator
from .base import ChainOperator as ChainOperator
from .bellman import BellmanOperator as BellmanOperator
from .control import build_control_operator as build_control_operator
from .stability import Stability as Stability
from .traces import build_trace_operator as build_trace_operator
from .windows import pair_window_operator as pair_window_operator
from .windows import state_window_operator as state_window_operator
