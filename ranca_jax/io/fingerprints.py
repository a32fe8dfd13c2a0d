"""Change detection: fast fingerprints of file metadata, and exact digests of content."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from ranca_jax.io.urls import RemotePath

_READ_CHUNK_BYTES = 2**22


def walk_files(path: Path | str) -> Iterator[str]:
    """Yield `path` if it is not a directory, or else every file under it, in arbitrary order."""
    if not Path(path).is_dir():
        yield str(path)
    for directory, _, filenames in os.walk(path, followlinks=True):
        yield from (f"{directory}{os.sep}{filename}" for filename in filenames)


def compute_stat_fingerprint(paths: Iterable[Path | str]) -> str:
    """Hash the inode, size, mtime and ctime of files, without reading their content.

    The ctime is included because, unlike the mtime, no program can set it back.

    Args:
        paths: The files, in any order. Missing files are skipped.

    Returns:
        16 hexadecimal digits, which change if a file is written, touched, added or deleted, but
        not if the files' directory is moved.
    """
    hash_sum = 0
    urls = []
    for path in paths:
        if isinstance(path, RemotePath):
            urls.append(path)
            continue
        try:
            stat = os.stat(path)  # noqa: PTH116 - a Path for each of a million chunks is slow
        except FileNotFoundError:
            continue
        fields = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        hash_sum += xxhash.xxh3_64_intdigest(fields.encode())
    if urls:
        from ranca_jax.io.read.remote_stores import fetch_versions

        hash_sum += sum(
            xxhash.xxh3_64_intdigest(str(text).encode()) for text in fetch_versions(urls)
        )
    return f"{hash_sum % 2**64:016x}"


def compute_file_digest(path: Path) -> str:
    """Hash a file's content, or the relative paths and contents of a directory's files."""
    digest = xxhash.xxh3_128()
    for filename in sorted(walk_files(path)):
        digest.update(os.fsencode(Path(filename).relative_to(path).as_posix()))
        with Path(filename).open("rb") as file:
            while chunk := file.read(_READ_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def compute_array_digest(array: np.ndarray) -> str:
    """Hash the bytes of `array` in C order. The shape and dtype are not included."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data.cast("B"))
