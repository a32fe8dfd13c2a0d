"""`jax.jit` with a disk cache of traces. JAX caches compiled code, but traces in each process."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import xxhash

_PACKAGE_DIRECTORY = Path(__file__).parent
_DIGEST_BYTES = 16
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision")  # those that change a trace


@cache
def _compute_code_version(package_directory: Path) -> str:
    """Return a digest of the package's source, followed by the JAX and Flax versions.

    Every module is hashed, so that moving traced code cannot leave stale traces in use.
    """
    paths = sorted(package_directory.rglob("*.py"))
    digest = xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))
    return f"{digest} {jax.__version__} {version('flax')}"


def _load_or_export(path: Path, export: Callable[[], jax.export.Exported]) -> jax.export.Exported:
    """Load the trace at `path`, or call `export` and save its result there.

    Each file starts with a digest of its content, so a corrupt or partial file is rewritten.
    """
    with suppress(OSError):
        stored = path.read_bytes()
        if xxhash.xxh3_128_digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return jax.export.deserialize(bytearray(stored[_DIGEST_BYTES:]))
    trace = export().serialize()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(xxhash.xxh3_128_digest(trace) + trace)
    return jax.export.deserialize(trace)


def jit_with_trace_cache(
    static_argument_count: int,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a `jax.jit` decorator that stores traces in JAX's compilation cache directory.

    Args:
        static_argument_count: The number of leading arguments that are static. Their `repr` is
            part of the cache key, so different values must have different ones.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call_cached_trace(*arguments: Any) -> Any:
            cache_directory = jax.config.values["jax_compilation_cache_dir"]
            if not cache_directory or "://" in cache_directory:
                return function(*arguments)
            static_arguments = arguments[:static_argument_count]
            leaves, tree = jax.tree.flatten(arguments[static_argument_count:])
            shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
            key_parts = (
                _compute_code_version(_PACKAGE_DIRECTORY),
                jax.default_backend(),
                [jax.config.values[option] for option in _JAX_OPTIONS],
                static_arguments,
                tree,
                shapes,
            )
            key = xxhash.xxh3_128_hexdigest(repr(key_parts).encode())
            path = Path(cache_directory, "traces", f"{function.__name__}-{key}")
            jitted = jax.jit(
                lambda *arrays: function(*static_arguments, *jax.tree.unflatten(tree, arrays))
            )
            return _load_or_export(path, lambda: jax.export.export(jitted)(*shapes)).call(*leaves)

        return jax.jit(call_cached_trace, static_argnums=range(static_argument_count))

    return decorate
