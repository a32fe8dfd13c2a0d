"""Atomic file writes, and versioned JSON files."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ranca_jax.errors import RancaError, wrap_read_errors

_MAX_SHOWN_VALUE_LENGTH = 80


class UnsupportedVersionError(RancaError):
    """A file has a format version that this release cannot read."""


def remove_path(path: Path) -> None:
    """Delete a file, symbolic link or directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `RancaError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RancaError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` unless the body raises."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        with wrap_write_errors(path):
            yield temporary_path
            temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def create_directory(path: Path) -> None:
    """Create a directory and check that it is writable, so that a long run does not fail late."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        probe_path = path / f".{uuid.uuid4().hex[:12]}.partial"
        probe_path.write_bytes(b"probe")
        probe_path.unlink()
    except OSError as error:
        raise RancaError(f"cannot write to {path}: {error.strerror or error}") from error


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, as indented JSON."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON object whose "format_version" is from 1 to `max_version`."""
    with wrap_read_errors(path):
        content = json.loads(path.read_bytes())
        if content["format_version"] not in range(1, max_version + 1):
            raise UnsupportedVersionError(
                f"{path} has format version {content['format_version']}, and this release reads "
                f"up to version {max_version}: upgrade ranca-jax"
            )
    return dict(content)


def describe_changes(old: Any, new: Any, key: str = "") -> list[str]:
    """Return "dotted.key (was X, now Y)" for each leaf that differs between two JSON-like trees."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            change
            for name in old | new
            for change in describe_changes(
                old.get(name), new.get(name), f"{key}.{name}".lstrip(".")
            )
        ]
    old_text = json.dumps(old)
    new_text = json.dumps(new)
    if old_text == new_text:
        return []
    return [
        f"{key} (was {old_text[:_MAX_SHOWN_VALUE_LENGTH]}, "
        f"now {new_text[:_MAX_SHOWN_VALUE_LENGTH]})"
    ]
