"""Studies and batched fits give one answer on any number of devices and processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import numpyro_fiducial as nf

SCRIPT = """
import sys, jax, numpy as np
path, *cluster = sys.argv[1:]
if cluster:
    address = "127.0.0.1:" + cluster[0]
    jax.distributed.initialize(
        address, 2, int(cluster[1]),
        coordinator_bind_address=address, cluster_detection_method="deactivate",
    )
else:
    jax.config.update("jax_num_cpu_devices", 2)
assert jax.device_count() == 2
from tests.test_devices import answers
np.savez(path, **answers())
"""


def answers():
    model, sizes = nf.models.gamma_scale(2), {"num_chains": 2, "num_samples": 500}
    quantities = {"rate": lambda v: 1 / v["theta"]}
    study = nf.coverage(
        model, 0, {"theta": 3.0}, size=5, num_datasets=75, quantities=quantities, **sizes
    )
    datasets = [{"y": np.arange(1.0, 6) * scale} for scale in (1, 2, 3)]
    idata = model.sample_many(0, datasets, **sizes)
    return {"low": study.low.values, "draws": idata["posterior"]["theta"].values}


@pytest.fixture(scope="module")
def on_one_device():
    assert jax.device_count() == 1
    return answers()


def assert_same_in_subprocesses(expected, folder, clusters):
    paths = [folder / f"{number}.npz" for number in range(len(clusters))]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, path, *cluster],
            cwd=Path(__file__).parents[1],
            env=environment,
        )
        for path, cluster in zip(paths, clusters, strict=True)
    ]
    try:
        assert not any(process.wait(timeout=400) for process in processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for path in paths:
        with np.load(path) as found:
            for name, values in expected.items():
                np.testing.assert_array_equal(found[name], values)


def test_two_devices(on_one_device, tmp_path):
    assert_same_in_subprocesses(on_one_device, tmp_path, [()])


def test_two_processes(on_one_device, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    assert_same_in_subprocesses(on_one_device, tmp_path, [(port, "0"), (port, "1")])
