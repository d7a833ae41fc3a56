"""Time `sa_rl.solve` against every method of QuantEcon and mdpsolver, at equal accuracy.

    python experiments/benchmarks/planning.py [--states 2000 100000] [--only ring] [--million]

Each solver starts from a model already built in its own format, is warmed up, and is asked for the
same guaranteed error, 1e-10 of the mean absolute value. A peer runs in a child process, which is
stopped once it is clearly slower than the best. The table shows each library's fastest method.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable

import numpy as np
from scipy import sparse

import sa_rl

Solver = Callable[[], tuple[float, np.ndarray]]
"""A function that solves the model once, and returns the elapsed seconds and the values."""


def build_model(
    successors: np.ndarray, probabilities: np.ndarray, rewards: np.ndarray
) -> sa_rl.FiniteMDP:
    """Return a model from (S, A, branches) successors and probabilities, and (S, A) rewards."""
    n_states, n_actions, branches = successors.shape
    return sa_rl.FiniteMDP(
        n_states,
        n_actions,
        offsets=np.arange(n_states * n_actions + 1) * branches,
        probability=np.broadcast_to(probabilities, successors.shape).flatten(),
        next_state=successors.astype(np.int32).ravel(),
        reward=np.repeat(rewards.ravel(), branches),
        terminated=np.zeros(successors.size, dtype=bool),
        start=np.full(n_states, 1 / n_states),
    )


def build_ring(size: int) -> sa_rl.FiniteMDP:
    """Return a cycle with moves of at most two states, and random probabilities and rewards."""
    rng = np.random.default_rng(0)
    successors = (np.arange(size)[:, None, None] + np.tile(np.arange(-2, 3), (4, 1))) % size
    return build_model(successors, rng.dirichlet(np.ones(5), (size, 4)), rng.random((size, 4)))


def build_queue(size: int) -> sa_rl.FiniteMDP:
    """Return a queue whose action is the service rate, with service and holding costs."""
    length, rate = np.arange(size)[:, None], np.array([0.2, 0.35, 0.45, 0.6])
    successors = np.clip(length[..., None] + np.tile([-1, 0, 1], (4, 1)), 0, size - 1)
    probabilities = np.column_stack([rate, 0.65 - rate, np.full(4, 0.35)])
    return build_model(successors, probabilities, -length / 100 - 5 * rate**2)


def build_grid(size: int) -> sa_rl.FiniteMDP:
    """Return a slippery square grid with random step costs, and reward 1 in its center."""
    side = round(size**0.5)
    cell = np.stack(np.divmod(np.arange(side * side), side), axis=-1)
    moves = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])[(np.arange(4)[:, None] + [0, 1, -1]) % 4]
    successors = np.clip(cell[:, None, None] + moves, 0, side - 1) @ [side, 1]
    rewards = -0.01 * np.random.default_rng(0).random((side * side, 4))
    rewards[side * (side // 2) + side // 2] = 1
    return build_model(successors, np.array([0.8, 0.1, 0.1]), rewards)


PROBLEMS = {
    "garnet": (lambda size: sa_rl.envs.garnet(size, 4, 5, seed=0), 0.99),
    "ring": (build_ring, 0.999),
    "queue": (build_queue, 0.999),
    "grid": (build_grid, 0.999),
}


def add_timer(function: Callable[[], np.ndarray]) -> Solver:
    def run_solver() -> tuple[float, np.ndarray]:
        start_time = time.perf_counter()
        values = function()
        return time.perf_counter() - start_time, values

    return run_solver


def build_transition_matrix(mdp: sa_rl.FiniteMDP) -> sparse.csr_matrix:
    rows = sparse.csr_matrix(mdp.continuation, copy=True)
    rows.sum_duplicates()
    return rows


def create_quantecon_solvers(mdp: sa_rl.FiniteMDP, gamma: float, error: float) -> dict[str, Solver]:
    from quantecon.markov import DiscreteDP

    pairs = np.divmod(np.arange(mdp.legal.size), mdp.n_actions)
    peer = DiscreteDP(mdp.mean_reward.copy(), build_transition_matrix(mdp), gamma, *pairs)
    peer.solve("mpi", max_iter=1)  # Compiles, before any child starts.

    def create_solver(name: str, **options: int) -> Solver:
        return add_timer(lambda: peer.solve(name, epsilon=2 * error, max_iter=10**7, **options).v)

    modified = {f"mpi, k={k}": create_solver("mpi", k=k) for k in (20, 5, 10, 100)}
    return modified | {"pi": create_solver("pi"), "vi": create_solver("vi")}


def create_mdpsolver_solvers(mdp: sa_rl.FiniteMDP, gamma: float, error: float) -> dict[str, Solver]:
    import mdpsolver

    def nest_rows(flat: np.ndarray) -> list[list[list[float]]]:
        pairs = [part.tolist() for part in np.split(flat, rows.indptr[1:-1])]
        return [pairs[i : i + mdp.n_actions] for i in range(0, len(pairs), mdp.n_actions)]

    rows = build_transition_matrix(mdp)
    model = {"tranMatProbs": nest_rows(rows.data), "tranMatColumns": nest_rows(rows.indices)}
    rewards = mdp.mean_reward.reshape(mdp.legal.shape).tolist()

    def create_solver(**options: object) -> Solver:
        def run_solver() -> tuple[float, np.ndarray]:
            peer = mdpsolver.model()  # A reused model would start from its last solution.
            peer.mdp(discount=gamma, rewards=rewards, **model)
            peer.solve(tolerance=2 * error, makeFinalCheck=False, **options)
            return peer.getRuntime() / 1000, np.array(peer.getValueVector())

        return run_solver

    return {
        "mpi": create_solver(parallel=False),
        "mpi, parallel": create_solver(),
        "mpi, k=10": create_solver(parIterLim=10, parallel=False),
        "mpi, gs": create_solver(update="gs", parallel=False),
        "pi": create_solver(algorithm="pi", parallel=False),
    }


def measure_solver(solver: Solver, timeout: float) -> tuple[float, np.ndarray] | None:
    """Return the fastest of several runs, or None if the first exceeds `timeout` seconds."""

    def run_repeatedly() -> None:
        runs = [solver()]
        sender.send(None)
        while len(runs) < 7 and sum(seconds for seconds, _ in runs) < 2:
            runs.append(solver())
        sender.send(min(runs, key=lambda run: run[0]))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run_repeatedly)
    child.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            return None
        receiver.recv()
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def find_fastest_solver(
    solvers: dict[str, Solver], timeout: float
) -> tuple[str, float, np.ndarray] | None:
    fastest = None
    for name, solver in solvers.items():
        run = measure_solver(solver, min(timeout, 1 + 2 * fastest[1]) if fastest else timeout)
        if run and (fastest is None or run[0] < fastest[1]):
            fastest = name, *run
    return fastest


def compare_solvers(name: str, size: int, timeout: float) -> None:
    build_problem, gamma = PROBLEMS[name]
    mdp = build_problem(size)
    best = sa_rl.solve(mdp, gamma)
    exact = sa_rl.evaluate(mdp, best.policy, gamma).v
    scale = np.abs(exact).mean()
    solver = add_timer(lambda: sa_rl.solve(mdp, gamma).v)
    duration = min(solver()[0] for _ in range(7))

    def format_cell(seconds: float, values: np.ndarray) -> str:
        return f"{1000 * seconds:,.1f} ms, error {np.abs(values - exact).max() / scale:.0e}"

    cells = [f"{name}, γ = {gamma}", f"{mdp.n_states:,}", format_cell(duration, best.v)]
    for solvers in (create_quantecon_solvers, create_mdpsolver_solvers):
        if fastest := find_fastest_solver(solvers(mdp, gamma, 1e-10 * scale), timeout):
            cells += [
                f"{format_cell(*fastest[1:])} ({fastest[0]})",
                f"{fastest[1] / duration:.1f}×",
            ]
        else:
            cells += [f"over {timeout:g} s", f"over {timeout / duration:.0f}×"]
    print("|", " | ".join(cells), "|", flush=True)


def benchmark_million_states() -> None:
    mdp = sa_rl.envs.garnet(10**6, 4, 5, seed=0)
    seconds, _ = add_timer(lambda: sa_rl.solve(mdp, 0.99).v)()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"A million-state Garnet: solved in {seconds:.1f} s; {peak:.2f} GiB peak memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time sa_rl.solve against its peers.")
    parser.add_argument("--states", type=int, nargs="+", default=[2000, 100_000])
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument(
        "--timeout", type=float, default=20, help="time limit in seconds for each peer method"
    )
    parser.add_argument("--million", action="store_true", help="measure memory at 1e6 states")
    options = parser.parse_args()
    if options.million:
        benchmark_million_states()
        return
    print("| Problem | States | sa_rl | QuantEcon | Speed-up | mdpsolver | Speed-up |")
    print("|---" * 7 + "|")
    for name in options.only:
        for size in options.states:
            compare_solvers(name, size, options.timeout)


if __name__ == "__main__":
    main()
