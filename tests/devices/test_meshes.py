"""Several devices and several processes agree with one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkde as jk

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(600)


def start_python(*arguments, devices):
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(ROOT),
    }
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, **pipe_options
    )


def collect_stdout(*processes):
    try:
        outputs = [process.communicate(timeout=580) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert not any(process.returncode for process in processes), "\n".join(sum(outputs, ()))
    return [stdout for stdout, _ in outputs]


def test_four_devices():
    (report,) = collect_stdout(
        start_python("-m", "pytest", "-q", "tests/devices/four_device_checks.py", devices=4)
    )
    assert "passed" in report


@pytest.mark.parametrize("keyword", ["timestamp", "shard_map", "not timestamp and not shard_map"])
@pytest.mark.slow_cases("^timestamp|^shard_map")
def test_accelerator_code_path(keyword):
    path = "tests/devices/accelerator_path_checks.py"
    (report,) = collect_stdout(start_python("-m", "pytest", "-q", path, "-k", keyword, devices=2))
    assert "passed" in report


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    reports = collect_stdout(
        *(start_python("examples/cluster.py", address, "2", k, devices=1) for k in "01")
    )
    x = np.float32(np.concatenate([np.random.default_rng(k).normal(size=(256, 2)) for k in (0, 1)]))
    fit = jk.select_bandwidth(jk.kde(x, 1.0))
    expected = [
        *fit.bandwidth.h,
        fit.value,
        jax.grad(lambda h: jk.criteria.mlcv(jk.kde(x, h)))(0.3),
    ]
    for report in reports:
        np.testing.assert_allclose(np.array(report.splitlines()[-1].split(), float), expected, 2e-3)
