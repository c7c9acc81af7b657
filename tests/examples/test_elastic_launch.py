"""The digits examples under real elastic launchers, whose workers and agents are killed.

Both launchers listen on every interface, and Ray asks for a cloud's metadata even with its usage
statistics off. So each scene runs in namespaces of its own, which have only a loopback interface,
and in which every process ends with the scene.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import pytest
import torch

from examples.demo import records, trained_on
from redeal import RandomSampler
from tests.torch.processes import LOOPBACK

pytestmark = pytest.mark.matrix

ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def isolated(scene, out):
    tools = shutil.which("unshare") and shutil.which("ip")
    if not tools or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs Linux namespaces, unshare and ip")
    code = f"import {__name__} as m; m.{scene.__name__}(m.Path({str(out)!r}))"
    command = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, "-c", code]
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths have a limit
        settings = {
            "TMPDIR": short,
            "HOME": short,
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or an agent that joins waits in vain
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        }
        subprocess.run(
            command, cwd=ROOT, env=os.environ | LOOPBACK | settings, check=True, timeout=500
        )


def start(*arguments):
    return subprocess.Popen([sys.executable, *map(str, arguments)])


def train_on(job, out, world_size, steps):
    """Wait for so many further steps on this world size. Returns each rank's process id."""
    known = {record["pid"] for record in records(out)}
    while True:
        new = [r for r in records(out) if r["pid"] not in known and r["world_size"] == world_size]
        if len(new) >= steps * world_size:
            return {record["rank"]: record["pid"] for record in new}
        assert job.poll() is None, "the job ended early"
        time.sleep(0.05)


def world_sizes(out):
    return [size for size, _ in groupby(r["world_size"] for r in records(out) if r["rank"] == 0)]


def assert_whole(out, epochs):
    orders = [RandomSampler(1500).take(range(1500), epoch).tolist() for epoch in range(epochs)]
    steps = [(e, orders[e][at : at + 64]) for e in range(epochs) for at in range(0, 1500, 64)]
    assert trained_on(out) == steps
    firsts = [log.read_text().partition(",")[0] for log in sorted(out.glob("log-*-0.jsonl"))]
    assert firsts.count('{"step": 0') == 1, "it started again from the top"


def agent(out, ranks, hosts):
    waits = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=10"
    return start(
        "-m",
        "torch.distributed.run",
        "--nnodes=1:2",
        "--max-restarts=3",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:29400",
        "--rdzv-id=digits",
        f"--rdzv-conf=is_host={hosts},{waits}",
        "--local-addr=127.0.0.1",
        "examples/elastic_digits.py",
        f"--out={out}",
        "--epochs=8",
        "--pause=0.2",
    )


def an_agent_joins_and_is_killed(out):
    first = agent(out, 1, hosts=True)
    train_on(first, out, 1, 7)
    second = agent(out, 2, hosts=False)
    train_on(first, out, 3, 12)
    workers = Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split()
    for pid in (second.pid, *map(int, workers)):
        os.kill(pid, signal.SIGKILL)
    assert first.wait() == 0


def test_torchrun_survives_an_agent_that_joins_and_one_that_is_killed(tmp_path):
    isolated(an_agent_joins_and_is_killed, tmp_path)
    assert world_sizes(tmp_path) == [1, 3, 1]
    assert_whole(tmp_path, 8)
    assert torch.load(tmp_path / "final.pt")["accuracy"] > 0.85


def a_worker_is_killed_and_then_the_cluster(out):
    job = start("examples/ray_train.py", f"--out={out}", "--workers=2", "--epochs=8")
    os.kill(train_on(job, out, 2, 45)[1], signal.SIGKILL)
    train_on(job, out, 2, 25)


def three_workers_finish(out):
    assert start("examples/ray_train.py", f"--out={out}", "--workers=3", "--epochs=8").wait() == 0


def test_ray_train_survives_a_dead_worker_and_is_restored_with_more(tmp_path):
    isolated(a_worker_is_killed_and_then_the_cluster, tmp_path)
    isolated(three_workers_finish, tmp_path)
    assert world_sizes(tmp_path) == [2, 3]
    assert len(list(tmp_path.glob("log-*"))) == 2 + 2 + 3
    assert_whole(tmp_path, 8)
