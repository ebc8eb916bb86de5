"""Attention by cuDNN's fused kernel, for an NVIDIA GPU.

The scores never reach the GPU's memory, and a causal mask or padding skips its keys. It runs only
when asked for by name, as it has no forward mode or second derivative.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.attention import Context, Pattern, hide

MAX_WIDTH = 128


def obstacle(
    pattern: Pattern, query: Any, key: Any, value: Any, bias: Any, context: Context
) -> str | None:
    """Why the kernel cannot compute this, if it cannot."""
    width = query.shape[-1]
    needs = {
        "bfloat16 or float16": query.dtype in (jnp.bfloat16, jnp.float16),
        f"heads of a multiple of 8, up to {MAX_WIDTH}": width % 8 == 0 and width <= MAX_WIDTH,
        "values as wide as keys": value.shape[-1] == width,
        "no attention dropout": context.seed is None,
        "no attention_bias": bias is None,
        "no quiet_softmax": not pattern.quiet,
    }
    unmet = next((need for need, met in needs.items() if not met), None)
    return unmet or (None if has_kernel() else "an NVIDIA GPU of compute capability 8.0 or more")


def has_kernel() -> bool:
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def fused(pattern: Pattern, query: Any, key: Any, value: Any, context: Context) -> jax.Array:
    """`attention.plain`, for operands that meet no `obstacle`."""
    (*batch, queries, _, _), keys = query.shape, key.shape[-3]
    only_keys = all(x is None for x in (context.hidden_pairs, context.first, context.last))
    if only_keys and not pattern.causal and context.hidden_keys is not None:
        return _without_hidden_keys(query, key, value, context.hidden_keys)
    if only_keys and context.hidden_keys is None:
        if not pattern.causal:
            lengths = jnp.full(math.prod(batch), keys, jnp.int32) if keys % 2 else None
            return _kernel(query, key, value, key_value_seq_lengths=lengths)
        # The kernel lines the queries up with the first keys, and fnn with the last.
        if pattern.contiguous and pattern.block is None and queries == keys:
            window = None if pattern.window is None else (pattern.window, 0)
            return _kernel(query, key, value, is_causal=True, local_window_size=window)
    scores = jnp.zeros((1,) * len(batch) + (1, queries, keys))
    return _masked(query, key, value, hide(pattern, context, scores) == 0)


def _even(x: jax.Array, *axes: int) -> jax.Array:
    return jnp.pad(x, [(0, x.shape[a] % 2 * (a in axes)) for a in range(-x.ndim, 0)])


def _kernel(query: Any, key: Any, value: Any, **options: Any) -> jax.Array:
    """Its gradient wants even lengths, so `options` must hide one more key after an odd number."""
    arrays = (_even(x.reshape(-1, *x.shape[-3:]), -3) for x in (query, key, value))
    y = jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")
    return y[:, : query.shape[-3]].reshape(query.shape)


def _without_hidden_keys(query: Any, key: Any, value: Any, hidden: jax.Array) -> jax.Array:
    """Moves the hidden keys to the end, where a length cuts them off. Order does not matter."""
    hidden = jnp.broadcast_to(hidden, key.shape[:-2])
    hidden, order = jax.lax.sort_key_val(
        hidden, jax.lax.broadcasted_iota(jnp.int32, hidden.shape, hidden.ndim - 1)
    )

    def moved(x: jax.Array) -> jax.Array:
        x = jnp.take_along_axis(x, order[..., None, None], -3, mode="promise_in_bounds")
        return jnp.where(hidden[..., None, None], 0, x)

    # With no key left, one key of zeros gives zeros.
    lengths = jnp.maximum((~hidden).sum(-1, dtype=jnp.int32), 1).ravel()
    return _kernel(query, moved(key), moved(value), key_value_seq_lengths=lengths)


def _masked(query: Any, key: Any, value: Any, visible: jax.Array) -> jax.Array:
    """Any mask `[..., heads or 1, Tq, Tk]`. The kernel wants no empty row."""
    *batch, queries, _, _ = query.shape
    visible = _even(visible, -2, -1)
    empty = ~visible.any(-1, keepdims=True)
    mask = visible | empty
    if any(size != 1 for size in mask.shape[:-3]):
        mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-3:]))
    y = _kernel(query, key, value, mask=mask.reshape(-1, *mask.shape[-3:]))
    return jnp.where(empty[..., :queries, :].swapaxes(-3, -2), 0, y)
