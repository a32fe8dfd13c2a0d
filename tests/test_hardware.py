"""Core counts under mock cgroups, and the choice of executor on mock devices."""

import os
from types import SimpleNamespace

import pytest
from helpers import write_text

from ranca_jax.blockwise import hardware
from ranca_jax.blockwise.executors import ClusterExecutor, ExecutorPool, ThreadExecutor

PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    environment = {name: value for name, value in os.environ.items() if "XLA_PYTHON" not in name}
    monkeypatch.setattr(os, "environ", environment)


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        (
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "10000"},
            5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_get_core_count_respects_quota(membership, files, expected_count, tmp_path, monkeypatch):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        write_text(tmp_path / name, text + "\n")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert hardware.get_core_count() == expected_count


@pytest.mark.parametrize(
    ("platform", "pool_bytes", "expected_type"),
    [
        ("cpu", 0, ClusterExecutor),
        ("tpu", 0, ThreadExecutor),
        ("gpu", 2, ClusterExecutor),
        ("gpu", 100, ThreadExecutor),
    ],
)
def test_select_executor_starts_processes_only_if_they_can_use_device(
    platform, pool_bytes, expected_type, monkeypatch, caplog
):
    memory_stats = {"pool_bytes": pool_bytes, "bytes_limit": 100}
    device = SimpleNamespace(platform=platform, memory_stats=lambda: memory_stats)
    monkeypatch.setattr(hardware, "_get_devices", lambda: [device])
    with ExecutorPool(4, None) as pool:
        assert type(pool.select_executor(is_large=True, has_block_option=False)) is expected_type
        assert type(pool.select_executor(is_large=False, has_block_option=False)) is ThreadExecutor
    assert (PREALLOCATE_VARIABLE in caplog.text) == (pool_bytes == 100)


@pytest.mark.parametrize(("workers", "expected"), [(1, None), (2, "false"), (None, "false")])
def test_executor_pool_disables_preallocation_if_it_may_start_workers(workers, expected):
    ExecutorPool(workers, None)
    assert os.environ.get(PREALLOCATE_VARIABLE) == expected
