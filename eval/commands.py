"""Run the `ranca` command in a subprocess, and measure its time and memory."""

import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_POLL_INTERVAL_S = 0.05


class CommandResult(NamedTuple):
    seconds: float
    peak_gb: float  # peak resident memory of the largest single process
    client_gb: float  # peak resident memory of the main process
    stdout: str


def run_ranca(*arguments: object, python: str = sys.executable) -> CommandResult:
    """Run `ranca` with `arguments` on the interpreter `python`, and exit if it fails."""
    # Without -P, another release's interpreter would import the checkout in the working directory.
    command = [python, "-P", "-m", "ranca_jax", *map(str, arguments)]
    peak_gb_by_pid: dict[int, float] = {}
    with tempfile.TemporaryFile("w+") as stdout:
        start = time.perf_counter()
        client = psutil.Popen(command, stdout=stdout)
        while client.poll() is None:
            with suppress(psutil.Error):
                for process in (client, *client.children(recursive=True)):
                    rss_gb = process.memory_info().rss / 1e9
                    peak_gb_by_pid[process.pid] = max(peak_gb_by_pid.get(process.pid, 0), rss_gb)
            time.sleep(_POLL_INTERVAL_S)
        seconds = time.perf_counter() - start
        if client.returncode:
            sys.exit(f"command failed with exit status {client.returncode}: {' '.join(command)}")
        stdout.seek(0)
        peak_gb = max(peak_gb_by_pid.values())
        return CommandResult(seconds, peak_gb, peak_gb_by_pid[client.pid], stdout.read())
