import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from experiment_fixtures import CORRIDOR, LABELLED_CSV, assert_results_equal, write_file

import sa_rl
from sa_rl.cli import main
from sa_rl.experiment import Comparison, Sweep

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

STUDY = """
total_timesteps = 2000
gamma = 0.5
n_runs = 3
log_at = [100]
environments = ["model.csv", "corridor.py:Corridor"]
measures.blocked = "block.py:block_worker"

[algorithms.QLearning]
grid.stepsize = [0.1, 0.2]
"""

# The first worker to learn records its process id, and blocks until it is killed.
BLOCKING_MEASURE = """
import os
import time
from contextlib import suppress


def block_worker(agent):
    if os.getpid() != {client} and agent.num_timesteps:
        with suppress(FileExistsError):
            os.symlink(str(os.getpid()), {marker!r})
            time.sleep(300)
    return [0.0] * agent.n_runs
"""

CRASH_STUDY = """
total_timesteps = 10
gamma = 0.5
environments = ["model.csv"]
measures.crash = "crash.py:exit_worker"

[algorithms.QLearning]
grid.seed = [0, 1, 2]
"""

CRASH = """
import os


def exit_worker(agent):
    if os.getpid() != {client_pid} and agent.seed == 0:
        os._exit(1)
    return [0.0]
"""


@pytest.fixture(scope="module", autouse=True)
def extend_lost_worker_timeout():
    """Keep LocalCluster from closing a worker that is restarting 15 seconds after a crash."""
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        yield


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as running:
        yield running


def test_results_are_unchanged_by_killed_worker_without_shared_disk(cluster, tmp_path):
    project_directory, marker = tmp_path / "own", tmp_path / "busy"
    write_file(project_directory, "model.csv", LABELLED_CSV)
    write_file(project_directory, "corridor.py", CORRIDOR)
    write_file(
        project_directory,
        "block.py",
        BLOCKING_MEASURE.format(client=os.getpid(), marker=str(marker)),
    )
    sweep = Sweep.from_file(write_file(project_directory, "study.toml", STUDY))
    on_threads = sweep.run()
    shutil.rmtree(project_directory)

    with ThreadPoolExecutor(1) as background:
        running = background.submit(sweep.run, tmp_path, executor=cluster.scheduler_address)
        while not (marker.is_symlink() or running.done()):
            time.sleep(0.05)
        assert marker.is_symlink(), running.result()
        worker_pid = int(os.readlink(marker))
        assert worker_pid in {nanny.pid for nanny in cluster.workers.values()}
        os.kill(worker_pid, signal.SIGKILL)
        on_cluster = running.result()
    assert_results_equal(on_threads, on_cluster)
    run_names = [path.parent.name for path in on_cluster.folder.glob("*/events.*")]
    run_names.remove("comparison")
    assert len(run_names) == 4


def test_run_command_accepts_scheduler_address(cluster, tmp_path):
    write_file(tmp_path, "model.csv", LABELLED_CSV)
    text = 'total_timesteps = 10\ngamma = 0.5\nenvironments = "model.csv"\n[algorithms.QLearning]'
    file, address = write_file(tmp_path, "study.toml", text), cluster.scheduler_address
    initial_task_count = cluster.scheduler.n_tasks
    assert main(["run", str(file), "--logdir", str(tmp_path), "--scheduler", address]) == 0
    assert cluster.scheduler.n_tasks == initial_task_count + 1
    assert_results_equal(Sweep.from_file(file).run(), Comparison.load(tmp_path / "study_1"))


def test_agent_instance_on_cluster_raises_value_error(cluster):
    agent = sa_rl.agents.QLearning("FrozenLake-v1")
    with distributed.Client(cluster) as client, pytest.raises(ValueError, match="environments="):
        sa_rl.compare({"Q": agent}, 10, executor=client)


def test_configuration_that_kills_workers_fails_no_other(tmp_path):
    write_file(tmp_path, "model.csv", LABELLED_CSV)
    write_file(tmp_path, "crash.py", CRASH.format(client_pid=os.getpid()))
    sweep = Sweep.from_file(write_file(tmp_path, "study.toml", CRASH_STUDY))
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path / "dask"),
        scheduler_kwargs={"allowed_failures": 0},
    ) as single_worker_cluster:
        comparison = sweep.run(executor=single_worker_cluster.scheduler_address)
        assert single_worker_cluster.scheduler.n_tasks > 4  # An unrelated task was resubmitted.
    assert [result.status for result in comparison.values()] == ["failed", "finished", "finished"]
    assert "KilledWorker" in comparison.failures[0].message
