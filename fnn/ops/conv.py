"""Convolution over any number of spatial axes."""

import jax

from fnn.ops.windows import Window


def conv(window: Window, x: jax.Array, weight: jax.Array) -> jax.Array:
    return plain(window, x, weight)


def plain(window: Window, x: jax.Array, weight: jax.Array) -> jax.Array:
    space = "DHW"[-len(window.kernel) :]
    layout = "".join(window.around(space, "N", "C"))
    return jax.lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(layout, f"OI{space}", layout),
        feature_group_count=x.shape[layout.index("C")] // weight.shape[1],
    )
