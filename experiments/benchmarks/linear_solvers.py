"""Compare each compiled method of `sa_rl.mdp.linear_solve` with SciPy's solvers.

    OMP_NUM_THREADS=1 python experiments/benchmarks/linear_solvers.py

Each method solves (I − γP)x = b on the type of chain for which `solve_linear` selects it. The
script prints the minimum CPU time of three runs, and the maximum residual relative to the maximum
of x. `solve_linear` is timed in full, including the methods that it tries and abandons. SciPy's
solvers get I − γP prebuilt, and stop at a relative residual of 1e-13 in the Euclidean norm.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from sa_rl import FiniteMDP, solve
from sa_rl.mdp.linear_solve import solve_linear

GAMMA = 0.999
GRID_SIDE = 200
STATE_COUNT = GRID_SIDE**2
REPEAT_COUNT = 3


def build_matrix(successors: np.ndarray) -> Any:
    """Return γP for a chain that moves to each row's `successors` with random probabilities."""
    width = successors.shape[1]
    weights = np.random.default_rng(0).dirichlet(np.full(width, 5.0), STATE_COUNT)
    states = np.repeat(np.arange(STATE_COUNT), width)
    indices = states.astype(np.int32), successors.ravel().astype(np.int32)
    return sparse.csr_array((GAMMA * weights.ravel(), indices), shape=(STATE_COUNT, STATE_COUNT))


def build_grid_matrices() -> tuple[Any, Any]:
    """Return γP on a slippery grid with one goal, for an optimal policy and for a random walk."""
    state = np.arange(STATE_COUNT)[:, None]
    row, column = np.divmod(state, GRID_SIDE)
    next_row = np.clip(row + np.array([1, 0, -1, 0]), 0, GRID_SIDE - 1)
    next_column = np.clip(column + np.array([0, 1, 0, -1]), 0, GRID_SIDE - 1)
    neighbors = next_row * GRID_SIDE + next_column
    states, actions, slips = (axis.ravel() for axis in np.indices((STATE_COUNT, 4, 2)))
    next_states = neighbors[states, (actions + slips) % 4]
    rewards = states == STATE_COUNT // 3
    mdp = FiniteMDP.from_outcomes(states, actions, np.where(slips, 0.3, 0.7), next_states, rewards)
    pairs = 4 * state.ravel() + solve(mdp, GAMMA).actions
    return GAMMA * mdp.continuation[pairs], build_matrix(neighbors)


def build_problems() -> dict[str, tuple[Any, bool]]:
    """Return each problem's matrix, and whether its sparse LU factors fit in memory."""
    state = np.arange(STATE_COUNT)[:, None]
    ring = (state + np.array([-1, 0, 1])) % STATE_COUNT
    random_graph = np.random.default_rng(1).integers(STATE_COUNT, size=(STATE_COUNT, 5))
    optimal_grid, random_walk = build_grid_matrices()
    return {
        "Envelope elimination, on a ring": (build_matrix(ring), True),
        "Gauss–Seidel, on a random graph": (build_matrix(random_graph), False),
        "BiCGSTAB, on a grid under an optimal policy": (optimal_grid, True),
        "BiCGSTAB, on a grid under a random walk": (random_walk, True),
    }


def build_scipy_solvers(matrix: Any, b: np.ndarray, has_lu: bool) -> dict[str, Callable[[], Any]]:
    """Return SciPy's solvers for (I − matrix)x = b, by name."""
    system = sparse.csr_array(sparse.eye_array(STATE_COUNT) - matrix)
    solvers = {"bicgstab": lambda: linalg.bicgstab(system, b, rtol=1e-13, maxiter=2000)[0]}
    if has_lu:
        for ordering in "COLAMD", "MMD_AT_PLUS_A":
            solvers[f"spsolve, {ordering}"] = partial(linalg.spsolve, system.tocsc(), b, ordering)
    else:
        solvers["gmres"] = lambda: linalg.gmres(system, b, rtol=1e-13, maxiter=20)[0]
    return solvers


def measure_solver(solver: Callable[[], Any]) -> tuple[float, np.ndarray]:
    """Return the minimum CPU time of `solver` in seconds, which omits compilation, and x."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.process_time()
        x = solver()
        durations.append(time.process_time() - start_time)
    return min(durations), x


def main() -> None:
    b = np.random.default_rng(2).random(STATE_COUNT)
    for title, (matrix, has_lu) in build_problems().items():
        print(title)
        solvers = {"solve_linear": partial(solve_linear, matrix, b)}
        solvers |= build_scipy_solvers(matrix, b, has_lu)
        results = {name: measure_solver(solver) for name, solver in solvers.items()}
        for name, (duration, x) in results.items():
            residual = np.abs(b + matrix @ x - x).max() / np.abs(x).max()
            ratio = duration / results["solve_linear"][0]
            print(f"  {name:24}{1e3 * duration:8.1f} ms{ratio:7.1f}x  residual {residual:.0e}")


if __name__ == "__main__":
    main()
