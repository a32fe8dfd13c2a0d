"""The guard that keeps a run from replacing or deleting a file that the user made or edited."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.atomic import atomic_write, create_directory, read_versioned_json, write_json
from ranca_jax.io.fingerprints import compute_file_digest, compute_stat_fingerprint, walk_files

FORMAT_VERSION = 1
# For models in which a field's alias, if it has one, is its stored JSON key.
STORED_MODEL_CONFIG = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class OutputChecksum(BaseModel):
    """One version of an image's output, which may be a large file or a directory."""

    model_config = STORED_MODEL_CONFIG

    cache_key: Annotated[str, Field(alias="recipe")]  # changes with anything the output depends on
    digest: str
    stat_fingerprint: Annotated[str, Field(alias="stamp")] = ""


def fingerprint_output(path: Path) -> str:
    """Return the stat fingerprint of a file, or of all files in a directory."""
    return compute_stat_fingerprint(walk_files(path))


def matches_checksum(path: Path, checksum: OutputChecksum | str) -> bool:
    """Return whether `path` has this checksum. A string is the digest of a small file's bytes."""
    if isinstance(checksum, str):
        return path.is_file() and xxhash.xxh3_128_hexdigest(path.read_bytes()) == checksum
    # An equal stat fingerprint saves reading the content.
    return path.exists() and (
        fingerprint_output(path) == checksum.stat_fingerprint
        or compute_file_digest(path) == checksum.digest
    )


@dataclass
class OutputManifest:
    """The checksums of the files that ranca wrote to a directory. Any other file is the user's.

    Attributes:
        directory: the directory that the file names are relative to.
        checksums: by file name. An interrupted write leaves both the old and the new checksum.
        overwrite: whether the user's files may be replaced too.
        input_paths: the resolved paths of the run's inputs, which are never replaced.
        save_checksums: stores the checksums, for `write_files`. An image's manifest needs none,
            since its checksums are stored in its record.
    """

    directory: Path
    checksums: Mapping[str, Sequence[OutputChecksum | str]]
    overwrite: bool = False
    input_paths: Set[Path] = frozenset()
    save_checksums: Callable[[Mapping[str, Any]], None] | None = field(default=None, repr=False)

    @classmethod
    def for_command(cls, directory: Path, command: str, overwrite: bool = False) -> Self:
        """Create `directory`, and load the manifest of what `ranca <command>` wrote there."""
        create_directory(directory)
        path = directory / f".ranca-{command}.json"
        with wrap_read_errors(path):
            stored = read_versioned_json(path, FORMAT_VERSION)["files"] if path.exists() else {}
            checksums = dict(stored)

        def save_checksums(files: Mapping[str, Any]) -> None:
            write_json(path, {"format_version": FORMAT_VERSION, "files": files})

        return cls(directory, checksums, overwrite, save_checksums=save_checksums)

    @classmethod
    def for_summary(cls, directory: Path, path: Path, overwrite: bool) -> Self:
        """Load the manifest of a result directory's summary and report from the file `path`."""
        try:
            checksums = dict(json.loads(path.read_bytes()))
        except OSError, ValueError:
            checksums = {}
        return cls(directory, checksums, overwrite, save_checksums=partial(write_json, path))

    def is_unmodified(self, name: str) -> bool:
        """Return whether this file exists, and has content that ranca wrote to it."""
        path = self.directory / name
        return any(matches_checksum(path, checksum) for checksum in self.checksums.get(name, ()))

    def is_protected(self, name: str) -> bool:
        """Return whether the user made or edited this file, and did not ask to overwrite it."""
        return (self.directory / name).exists() and not (self.overwrite or self.is_unmodified(name))

    def is_input(self, name: str) -> bool:
        path = self.directory / name
        return path in self.input_paths or path.resolve() in self.input_paths

    def check_replaceable(self, name: str) -> None:
        """Raise if writing this file would destroy an input or the user's work."""
        path = self.directory / name
        if self.is_input(name):
            raise RancaError(f"the output {path} is also an input: choose another output directory")
        if self.is_protected(name):
            problem = (
                "is not as we wrote it, so it may have been edited"
                if name in self.checksums
                else "already exists and was not written by ranca"
            )
            raise RancaError(
                f"{path} {problem}: move it, choose another output directory, or pass --overwrite"
            )

    def write_files(self, contents: Mapping[str, bytes], input_paths: Iterable[Path] = ()) -> None:
        """Write small files, and delete the manifest's other files if they are unmodified.

        Args:
            contents: each file's bytes, by its name relative to the directory.
            input_paths: more files that must not be replaced.
        """
        assert self.save_checksums
        self.input_paths = {*self.input_paths, *(path.resolve() for path in input_paths)}
        for name in contents:
            self.check_replaceable(name)
        digests = {name: [xxhash.xxh3_128_hexdigest(content)] for name, content in contents.items()}
        # Store the new digests beside the old ones first, so that a kill leaves no file unlisted.
        self.save_checksums(
            {
                name: [*self.checksums.get(name, ()), *digests.get(name, ())]
                for name in {**self.checksums, **digests}
            }
        )
        for name, content in contents.items():
            create_directory((self.directory / name).parent)
            with atomic_write(self.directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        for name in self.checksums.keys() - contents.keys():
            path = self.directory / name
            if path.resolve().is_relative_to(self.directory.resolve()) and self.is_unmodified(name):
                path.unlink()
        self.save_checksums(digests)
        self.checksums = digests
