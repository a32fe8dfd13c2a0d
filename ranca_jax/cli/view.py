"""The subcommand `ranca view`. Its docstring is the help text."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import ranca_jax


def view(
    results: Annotated[Path, Argument(help="The result directory to open.")],
    image: Annotated[
        str | None, Argument(help="The image's name in summary.csv. The default is the first.")
    ] = None,
) -> None:
    """Look at a result in napari, and correct it.

    This needs the extra `napari` of ranca-jax.
    """
    from ranca_jax.process_setup import disable_gpu_preallocation

    disable_gpu_preallocation()  # the viewer needs the GPU too
    ranca_jax.view(results, image)
