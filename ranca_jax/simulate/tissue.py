"""The parameters of a simulated specimen and its microscope, and three presets."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tissue:
    """Parameters of `simulate`.

    The defaults match light-sheet images of cleared mouse cortex at 2.5 x 0.75 x 0.75 um.
    A `*_share` field is a fraction of the nuclei, and a `*_spread` field is the standard deviation
    of a logarithm.
    """

    diameter_px: float = 12.5  # of a typical nucleus
    planes: float = 2.9  # number of planes that a typical nucleus spans

    # Placement.
    fill: float = 0.17  # fraction of the volume that nuclei occupy
    spacing: float = 0.95  # minimum distance between two centres, divided by the sum of the radii
    patchiness: float = 0.0  # 0 distributes nuclei uniformly, 1 groups them in clusters
    alignment: float = 0.0  # 1 aligns elongated nuclei with their neighbours, as in muscle
    layer_width: float = 0.0  # of curved dense layers, such as epithelia, in diameters; 0 for none
    layer_fill: float = 0.8  # `fill` inside a layer
    layer_size: float = 1.0  # diameter of a layer's nuclei, relative to `diameter_px`
    layer_ovality: float = 1.0  # aspect ratio of a layer's nuclei, which are perpendicular to it
    layer_curve: float = 4.0  # approximate radius of curvature of a layer, in diameters

    # Shape.
    size_spread: float = 0.13  # of the diameter
    giant_share: float = 0.0  # nuclei with 2 to 4 times the diameter
    cap_share: float = 0.0  # nuclei sectioned off-centre, which appear small and dim
    elongation: float = 0.12  # scale of the log aspect ratio; 0 gives spheres
    long_share: float = 0.03  # strongly elongated nuclei, such as those of vessels
    irregularity: float = 0.0  # amplitude of bends, tapers and corners
    lobed_share: float = 0.0  # nuclei with a notch
    mitotic_share: float = 0.0  # dividing nuclei

    # Stain.
    brightness: float = 420.0  # of a typical nucleus, in camera counts
    brightness_spread: float = 0.35
    faint_share: float = 0.0  # nuclei with 0.2 to 0.5 times the brightness
    texture: float = 0.08  # amplitude of the fine texture
    grain: float = 0.1  # scale of the fine texture, in diameters
    clouds: float = 0.03  # amplitude of a coarse texture, which is stretched with each nucleus
    cloud_size: float = 0.25  # scale of the coarse texture, in diameters
    threads: float = 0.0  # 1 renders chromatin as condensed threads
    rim: float = 0.0  # above 0, the periphery is brighter than the centre
    envelope: float = 0.0  # gain of a thin line of heterochromatin along the outline
    envelope_depth: float = 0.13  # width of that line, in radii
    chromocentres: float = 0.0  # mean number of bright spots per nucleus
    chromocentre_gain: float = 2.0
    chromocentre_size: float = 0.12  # relative to the nucleus
    nucleoli: float = 0.0  # mean number of dark spots per nucleus
    seam: float = 0.6  # strength of the dark line between touching nuclei; 0 for none
    overlap: float = 0.0  # 1 sums the intensities of overlapping nuclei
    occlusion: float = 0.0  # 1 lets one of two overlapping nuclei keep its full outline

    # Microscope.
    blur_px: float = 1.6  # lateral sigma of the point spread function
    blur_planes: float = 0.5  # axial sigma of the point spread function
    defocus: float = 0.0  # gain of out-of-focus nuclei at other depths
    haze: float = 0.8  # gain of scattered light
    offset: float = 310.0  # in camera counts
    noise: float = 25.0  # standard deviation of the read noise, in camera counts

    @property
    def voxel_px(self) -> np.ndarray:
        """The (z, y, x) voxel spacing, in pixels."""
        return np.array([self.diameter_px / self.planes, 1, 1])


CORTEX = Tissue()
CROWDED = Tissue(fill=0.4, spacing=0.9)
CULTURE = Tissue(
    diameter_px=18,
    fill=0.15,
    spacing=1.0,
    texture=0.12,
    blur_px=0.8,
    haze=0.05,
    offset=100,
    noise=8,
)
