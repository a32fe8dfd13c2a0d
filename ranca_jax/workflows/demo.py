"""`ranca demo`: segment simulated cleared tissue, whose true count is known."""

from typing import Any

from ranca_jax.io.atomic import atomic_write, create_directory
from ranca_jax.io.write.tiff_images import write_tiff
from ranca_jax.simulate import CORTEX, simulate
from ranca_jax.workflows.arguments import PathLike, parse_path
from ranca_jax.workflows.segment_files import segment_files

_VOXEL_UM = (2.5, 0.75, 0.75)


def demo(out: PathLike = "ranca-demo") -> dict[str, Any]:
    """Simulate a small volume and segment it.

    Args:
        out: The output directory. The volume is written to its `input` subdirectory.

    Returns:
        The volume's row of `summary.csv`, plus `true_count`, the number of simulated nuclei.
    """
    image, true_labels = simulate((20, 256, 256), CORTEX, seed=2027)
    path = parse_path(out, "out") / "input" / "simulated_tissue.tif"
    create_directory(path.parent)
    if not path.exists():
        with atomic_write(path) as temporary_path:
            write_tiff(temporary_path, image, _VOXEL_UM)
    [row] = segment_files(path, out)
    return row | {"true_count": int(true_labels.max())}
