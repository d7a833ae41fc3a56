from .examples import dissipative as dissipative
from .examples import krasnoselskii_mann as krasnoselskii_mann
from .examples import least_squares as least_squares
from .examples import linear as linear
from .examples import sgd as sgd
from .lyapunov import MoreauEnvelope as MoreauEnvelope
from .lyapunov import QuadraticFunction as QuadraticFunction
from .noise import Gaussian as Gaussian
from .noise import Independent as Independent
from .noise import MarkovChain as MarkovChain
from .noise import Uniform as Uniform
from .norms import LpNorm as LpNorm
from .norms import WeightedSupNorm as WeightedSupNorm
from .operator import BoundedNoise as BoundedNoise
from .operator import SubGaussianNoise as SubGaussianNoise
from .problem import Problem as Problem

def run(problem: Problem, steps: float = ..., **settings): ...  # type: ignore[no-untyped-def]
