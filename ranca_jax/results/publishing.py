"""Write an image's outputs so that neither a kill nor a rerun loses a file."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from ranca_jax.io.atomic import remove_path, wrap_write_errors
from ranca_jax.io.fingerprints import compute_file_digest
from ranca_jax.io.write.output import ImageResults, Output, WriteContext
from ranca_jax.results.image_state import ImageState
from ranca_jax.results.manifest import OutputChecksum, OutputManifest


@dataclass(frozen=True)
class OutputPublisher:
    """Writes the outputs of one image, whose lock the caller holds."""

    state: ImageState
    input_paths: Set[Path]  # of the whole run, resolved
    overwrite: bool

    @property
    def manifest(self) -> OutputManifest:
        state = self.state
        return OutputManifest(
            state.directory.path, state.record.checksums, self.overwrite, self.input_paths
        )

    @property
    def _staging_directory(self) -> Path:
        return self.state.work_directory / "drafts"

    def get_path(self, output: Output) -> Path:
        return self.state.directory.path / (self.state.record.name + output.suffix)

    def _is_up_to_date(self, path: Path, cache_key: str) -> bool:
        """An edited output counts as up to date too, so that it is kept unless overwriting."""
        checksum = self.state.record.outputs.get(path.name)
        return bool(
            checksum and checksum.cache_key == cache_key and path.exists() and not self.overwrite
        )

    def publish(
        self,
        keyed_outputs: Sequence[tuple[Output, str]],
        preserved_names: Set[str],
        results: ImageResults,
        context: WriteContext,
    ) -> None:
        """Write the outdated outputs, and delete the unmodified ones that are no longer requested.

        The caller must then call `ImageState.finish`.

        Args:
            keyed_outputs: each requested output, with its cache key.
            preserved_names: files that are neither written nor deleted.
            results: the data to write.
            context: the image's geometry, and the means to write in parallel.
        """
        requested = {self.get_path(output): (output, key) for output, key in keyed_outputs}
        outdated = {
            path: (output, key)
            for path, (output, key) in requested.items()
            if not (self._is_up_to_date(path, key) or path.name in preserved_names)
        }
        for path in outdated:
            self.manifest.check_replaceable(path.name)
        staged_paths = {}
        checksums = {}
        for path, (output, key) in outdated.items():
            staged_paths[path] = self._staging_directory / (key + output.suffix)
            with wrap_write_errors(path):
                self._staging_directory.mkdir(parents=True, exist_ok=True)
                output.write(staged_paths[path], results, context)
            digest = compute_file_digest(staged_paths[path])
            checksums[path.name] = OutputChecksum(cache_key=key, digest=digest)
        if outdated:
            self.state.begin_publishing(checksums)
        for path, staged_path in staged_paths.items():
            self.manifest.check_replaceable(path.name)  # the user may have edited it meanwhile
            with wrap_write_errors(path):
                if path.is_dir():
                    self._discard_output(path)
                staged_path.replace(path)
            self.state.commit_output(path.name)
        self._remove_other_outputs({*preserved_names, *(path.name for path in requested)})
        remove_path(self._staging_directory)

    def _remove_other_outputs(self, kept_names: Set[str]) -> None:
        for name in self.state.record.outputs.keys() - kept_names:
            path = self.state.directory.path / name
            if self.manifest.is_unmodified(name) and not self.manifest.is_input(name):
                self._discard_output(path)
            if not path.exists():
                self.state.forget_output(name)

    def _discard_output(self, path: Path) -> None:
        """Rename, not delete: a Zarr store that a kill left half deleted would look edited."""
        self._staging_directory.mkdir(parents=True, exist_ok=True)
        remove_path(self._staging_directory / "replaced")
        path.rename(self._staging_directory / "replaced")
