import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # The tests and their subprocesses share one compilation cache, separate from the user's.
    if "RANCA_TEST_CACHE" not in os.environ:
        cache_directory = tempfile.TemporaryDirectory()
        config.add_cleanup(cache_directory.cleanup)
        os.environ["RANCA_TEST_CACHE"] = cache_directory.name
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    os.environ["JAX_PLATFORMS"] = "cpu"
    if "PYTEST_XDIST_WORKER" in os.environ:  # xdist already runs one process per core
        os.environ["PJRT_NPROC"] = "1"
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real images that docs/training.md describes."""
    if not os.environ.get("RANCA_DATA"):
        pytest.skip("RANCA_DATA is not set")
    return Path(os.environ["RANCA_DATA"])


@pytest.fixture(scope="session")
def culture_image():
    """The (image, labels) of a simulated 2D cell culture."""
    from helpers import simulate_culture

    return simulate_culture(256, seed=1)


@pytest.fixture(scope="session")
def tissue():
    """The (image, labels) of a simulated volume of cleared tissue."""
    from ranca_jax.simulate import simulate

    return simulate((18, 200, 200), seed=7001)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs `ranca` in this process and returns (exit code, stdout, stderr)."""
    from ranca_jax.cli.app import main

    def run_main(*arguments):
        monkeypatch.setattr("sys.argv", ["ranca", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_main


@pytest.fixture
def page():
    """A laptop-sized Chromium page. Any console message or network request fails the test."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    errors = []
    urls = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        browser_page = browser.new_page(viewport={"width": 1366, "height": 660})
        browser_page.on("console", errors.append)
        browser_page.on("pageerror", errors.append)
        browser_page.on("request", lambda request: urls.append(request.url))
        yield browser_page
    assert not errors
    assert all(url.startswith(("data:", "blob:")) or url.endswith(".html") for url in urls)
