"""Convolutions for training on a CPU that multiplies in bfloat16, twice as fast as in float.

XLA uses those instructions for matrix products alone, so each pass is written as one.
"""

from functools import cache

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float
from numpy._core._multiarray_umath import __cpu_features__

MIN_CHANNEL_COUNT = 64  # with fewer, laying out the neighbours costs more than it saves
Kernel = Float[Array, "3 3 inputs outputs"]


@cache
def cpu_has_bfloat16() -> bool:
    return jax.default_backend() == "cpu" and bool(__cpu_features__.get("AVX512BF16"))


def _neighbourhoods(x: Float[Array, "y x channel"]) -> Float[Array, "y x 9*channel"]:
    padded, (rows, columns, _) = jnp.pad(x.astype(jnp.bfloat16), [(1, 1), (1, 1), (0, 0)]), x.shape
    shifted = [padded[a : a + rows, b : b + columns] for a in range(3) for b in range(3)]
    return jnp.concatenate(shifted, -1)


def _product(pattern: str, a: Array, b: Array) -> Array:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(pattern, a, b, preferred_element_type=jnp.float32)


@jax.custom_vjp
def convolve_mixed(x: Float[Array, "y x inputs"], kernel: Kernel) -> Float[Array, "y x outputs"]:
    """Factors are rounded to bfloat16, and sums are in float."""
    return _product("yxn,no->yxo", _neighbourhoods(x), rearrange(kernel, "a b i o -> (a b i) o"))


def _backward(factors: tuple[Array, Kernel], gradient: Array) -> tuple[Array, Kernel]:
    (x, kernel), around = factors, _neighbourhoods(gradient)
    to_x = _product("yxn,ni->yxi", around, rearrange(kernel[::-1, ::-1], "a b i o -> (a b o) i"))
    to_kernel = rearrange(_product("yxi,yxn->in", x, around), "i (a b o) -> a b i o", a=3, b=3)
    return to_x, to_kernel[::-1, ::-1]


convolve_mixed.defvjp(lambda *factors: (convolve_mixed(*factors), factors), _backward)
