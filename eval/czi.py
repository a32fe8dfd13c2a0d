"""Write CZI files for tests and benchmarks with Zeiss's library, pylibCZIrw.

pylibCZIrw has no wheel for Python 3.14, so uv runs this file on an older interpreter.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

# The pixels, their (x, y) origin, and the plane's index along each axis, such as {"Z": 3}.
Tile = tuple[np.ndarray, tuple[int, int], dict[str, int]]


def write_czi(path: Path, tiles: Sequence[Tile], **metadata: object) -> Path:
    """Write `tiles` to `path` and return it; `metadata` goes to pylibCZIrw's `write_metadata`."""
    from uv import find_uv_bin

    uv_options = ["-q", "--no-project", "--isolated", "--python", "<3.14", "--with", "pylibCZIrw"]
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "pixels.npz"), *(pixels for pixels, *_ in tiles))
        positions = [tile[1:] for tile in tiles]
        Path(directory, "metadata.json").write_text(json.dumps([positions, metadata]))
        script_command = ["python", "-I", __file__, directory, str(path)]
        subprocess.run([find_uv_bin(), "run", *uv_options, *script_command], check=True)
    return path


def _convert_to_czi(directory: str, path: str) -> None:
    """Convert the files that `write_czi` saved in `directory`. Runs in the subprocess."""
    from pylibCZIrw.czi import create_czi

    positions, metadata = json.loads(Path(directory, "metadata.json").read_text())
    channel_names = metadata.pop("channel_names", [])
    with create_czi(path) as file, np.load(Path(directory, "pixels.npz")) as tiles:
        for index, (origin, plane) in enumerate(positions):
            file.write(np.ascontiguousarray(np.atleast_3d(tiles[f"arr_{index}"])), origin, plane)
        file.write_metadata(channel_names=dict(enumerate(channel_names)), **metadata)


if __name__ == "__main__":
    _convert_to_czi(*sys.argv[1:])
