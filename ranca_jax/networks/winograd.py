"""3 x 3 convolutions in a quarter of the products: Winograd's F(4, 3), for a CPU.

Each 4 x 4 cell of the answer comes from the 6 x 6 pixels around it. Pixels and kernel are taken
to a basis in which the convolution is 36 matrix products, and the result is taken back.
"""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from ranca_jax.geometry import round_up

Spread = Float[Array, "6 6 inputs outputs"]

_LEAST_CHANNELS = 32  # with fewer, changing the basis costs more than it saves
_CELL, _WINDOW = 4, 6
_POINTS = np.array([0, 1, -1, 2, -2.0])  # at which polynomials are evaluated, besides infinity


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OF_KERNEL = _evaluation(3).astype(np.float32)
_OF_PIXELS = np.linalg.inv(_evaluation(_WINDOW)).T.astype(np.float32)
_TO_CELL = _evaluation(_CELL).T.astype(np.float32)


def is_winograd_faster(kernel: np.ndarray | Array) -> bool:
    is_wide = kernel.ndim == 4 and min(kernel.shape[2:]) >= _LEAST_CHANNELS
    return is_wide and jax.default_backend() == "cpu"


def transform_kernel[A: (np.ndarray, Array)](kernel: A) -> A:
    """A (3, 3, inputs, outputs) kernel in the basis, with the columns' axis first."""
    both = np.kron(_OF_KERNEL, _OF_KERNEL) @ kernel.swapaxes(0, 1).reshape(9, -1)
    return both.reshape(_WINDOW, _WINDOW, *kernel.shape[2:])


def _mixed(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """The matrix times the parts, along a new axis. As a sum it is one loop, and faster."""
    columns = matrix.T.reshape(len(parts), *np.insert([1] * parts[0].ndim, axis, -1))
    terms = [c * jnp.expand_dims(part, axis) for c, part in zip(columns, parts, strict=True)]
    return sum(terms[1:], terms[0])


@jax.jit
def _convolve_patches(x: Float[Array, "patch y x inputs"], kernel: Spread) -> Array:
    apart = jax.lax.optimization_barrier  # or XLA would work out each step again for the next
    rows, columns = x.shape[1:3]
    high, wide = round_up(rows, _CELL), round_up(columns, _CELL)
    x = jnp.pad(x, [(0, 0), (1, high - rows + 1), (1, wide - columns + 1), (0, 0)])
    for axis, side in ((1, high), (3, wide)):
        x = apart(x)
        shifted = [jax.lax.slice_in_dim(x, k, k + side - 3, _CELL, axis) for k in range(_WINDOW)]
        x = _mixed(_OF_PIXELS, shifted, 0)
    x = jnp.einsum("bapyxi,baio->bapyxo", apart(x), kernel)
    for axis in (4, 2):
        x = _mixed(_TO_CELL, list(apart(x)), axis)
    return rearrange(x, "p y a x b o -> p (y a) (x b) o")[:, :rows, :columns]


@custom_vmap
def convolve_winograd(x: Float[Array, "y x inputs"], kernel: Spread) -> Float[Array, "y x outputs"]:
    """A padded convolution. It has no gradient."""
    return _convolve_patches(x[None], kernel)[0]


@convolve_winograd.def_vmap
def _(_size: int, _batched: list[bool], x: Array, kernel: Spread) -> tuple[Array, bool]:
    """vmap's own rule would put the patches first, and the products would have to move them."""
    return _convolve_patches(x, kernel), True
