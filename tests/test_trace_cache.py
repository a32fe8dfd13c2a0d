from uuid import uuid4

import jax
import numpy as np
import pytest

from ranca_jax import trace_cache


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    """Replace the hashed package by a directory whose one module is unique to this test run."""
    (tmp_path / "__init__.py").write_text(f"# {uuid4()}")
    monkeypatch.setattr(trace_cache, "_PACKAGE_DIRECTORY", tmp_path)
    return tmp_path


def run_as_new_process(traced_gains, gain, values):
    """Scale `values` without any in-memory cache. Tracing appends `gain` to `traced_gains`."""
    trace_cache._compute_code_version.cache_clear()

    @trace_cache.jit_with_trace_cache(static_argument_count=1)
    def scale_test_values(gain, tree):
        traced_gains.append(gain)
        return gain * tree["values"]

    return scale_test_values(gain, {"values": np.float32(values)}).tolist()


def test_trace_is_cached_by_static_arguments_and_shapes(source_directory):
    traced_gains = []
    assert run_as_new_process(traced_gains, 2, [1, 2]) == [2, 4]
    assert run_as_new_process(traced_gains, 2, [3, 4]) == [6, 8]
    assert traced_gains == [2]
    assert run_as_new_process(traced_gains, 3, [1, 2]) == [3, 6]
    assert run_as_new_process(traced_gains, 2, [5]) == [10]
    assert traced_gains == [2, 3, 2]


def test_truncated_trace_file_is_rewritten(tmp_path):
    def fail_on_export():
        pytest.fail("an intact trace file must be loaded, not exported again")

    exported = jax.export.export(jax.jit(lambda value: 2 * value))(np.float32(0))
    path = tmp_path / "trace"
    trace_cache._load_or_export(path, lambda: exported)
    path.write_bytes(path.read_bytes()[:-40])
    assert trace_cache._load_or_export(path, lambda: exported).call(np.float32(3)) == 6
    assert trace_cache._load_or_export(path, fail_on_export).call(np.float32(3)) == 6


@pytest.mark.parametrize(
    "module_path", ["config.py", "inference/forward.py", "new/nested/module.py"]
)
def test_source_change_in_any_subpackage_invalidates_trace(source_directory, module_path):
    traced_gains = []
    path = source_directory / module_path
    path.parent.mkdir(parents=True, exist_ok=True)
    for source in ("VALUE = 1", "VALUE = 1", "VALUE = 2"):
        path.write_text(source)
        run_as_new_process(traced_gains, 2, [1, 2])
    assert traced_gains == [2, 2]
