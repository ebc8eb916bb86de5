"""What self-attention and cross-attention share: from keys and side inputs to the op's operands."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.core.errors import ConfigError
from fnn.core.module import Module
from fnn.layers import inputs, sequences
from fnn.layers.segments import Counts
from fnn.ops import cudnn_attention, dropout
from fnn.ops.attention import Context, Pattern, plain, weights
from fnn.ops.blocked_attention import attention
from fnn.ops.numerics import nan_unless
from fnn.ops.stored_attention import stored_attention


def head_width(d_model: int, n_heads: int) -> int:
    if d_model % n_heads:
        raise ConfigError(f"got d_model={d_model}, wanted a multiple of n_heads={n_heads}")
    return d_model // n_heads


def check_groups(heads: int, key_heads: int) -> None:
    if heads % key_heads:
        raise ConfigError(f"got {key_heads} key heads, wanted a divisor of {heads} heads")


class Keys(NamedTuple):
    """What some queries attend to. Hidden keys and values are zeros."""

    key: jax.Array  # [..., Tk, G, D], or a cache [..., G, Tk, D] if `filled` is given
    value: jax.Array
    context: Context
    pattern: Pattern
    width: int  # of a mask, a bias or the weights: Tk, or a stream's max_length
    columns: jax.Array | None = None  # [..., Tk]: each key's column there, unless it is its own
    filled: jax.Array | int | None = None
    ok: jax.Array | None = None  # [..., Tq]: a query that lacks keys it should see gives NaN


def counted_keys(pattern: Pattern, key: Any, value: Any, counts: Counts, queries: int) -> Keys:
    """The keys at `counts`, for queries that line up with the last of them."""
    context = Context(sequences.query_positions(counts.order, queries), counts.order)
    if counts.valid is not None:
        # A weight of zero would not stop a NaN.
        key, value = (jnp.where(counts.valid[..., None, None], x, 0) for x in (key, value))
        context = context._replace(hidden_keys=~counts.valid)
    if counts.first is not None:
        context = context._replace(first=sequences.query_positions(counts.first, queries, 0))
    if counts.first is not None and not pattern.causal:
        context = context._replace(last=sequences.query_positions(counts.last, queries, 0))
    pattern = dataclasses.replace(pattern, contiguous=counts.valid is None)
    return Keys(key, value, context, pattern, key.shape[-3])


def _by_cudnn(*operands: Any) -> jax.Array:
    if need := cudnn_attention.obstacle(*operands):
        raise ConfigError(f'got attention_kernel="cudnn", which needs {need}')
    pattern, query, key, value, _, context = operands
    return cudnn_attention.fused(pattern, query, key, value, context)


KERNELS: dict[str, Any] = {"auto": attention, "cudnn": _by_cudnn, "plain": plain}


class Attending(NamedTuple):
    """Attention with all its operands checked."""

    query: jax.Array  # [..., Tq, H, D]
    keys: Keys
    bias: jax.Array | None

    def output(self, m: Module, kernel: Any) -> jax.Array:
        """`[..., Tq, H * E]`, by an `attention_kernel`. It also emits the weights."""
        if not isinstance(kernel, str) or kernel not in KERNELS:
            raise ConfigError(f"got attention_kernel={kernel!r}, wanted one of {list(KERNELS)}")
        m.emit("weights", self.weights)
        query, keys, bias = self
        operands = keys.pattern, query, keys.key, keys.value, bias, keys.context
        y = (
            KERNELS[kernel](*operands)
            if keys.filled is None
            else stored_attention(*operands, keys.filled)
        )
        y = jax.lax.collapse(y, -2)
        return y if keys.ok is None else nan_unless(inputs.last_axis(keys.ok[..., None], y), y)

    def weights(self) -> jax.Array:
        """`[..., H, Tq, width]`."""
        query, keys, bias = self
        key = keys.key if keys.filled is None else keys.key.swapaxes(-3, -2)
        shares = weights(keys.pattern, query, key.astype(query.dtype), bias, keys.context)
        if keys.columns is not None:
            spread = jax.nn.one_hot(keys.columns, keys.width, dtype=shares.dtype)
            shares = jnp.einsum("...hqk,...kc->...hqc", shares, spread, precision="highest")
        if keys.ok is not None:
            shares = nan_unless(inputs.last_axis(keys.ok[..., None, :, None], shares), shares)
        return shares.astype(query.dtype)


def prepare(
    m: Module,
    query: jax.Array,
    keys: Keys,
    prob: jax.Array | None,
    mask: Any,
    bias: Any = None,
    mask_name: str = "mask_attn",
) -> Attending:
    """Adds dropout, and the side inputs that have an entry for each query and key."""
    *batch, queries, heads, _ = query.shape
    if mask is not None:
        per_head = inputs.array(mask, mask_name).ndim > len(batch) + 2
        mask = inputs.mask(mask, mask_name, batch + [heads] * per_head, [queries, keys.width])
        mask = mask if per_head else mask[..., None, :, :]
    if bias is not None:
        bias = inputs.floats(bias, name="attention_bias")
        bias = inputs.fitted(bias, "attention_bias", [*batch, heads, queries], [keys.width])
    if keys.columns is not None:
        columns = keys.columns[..., None, None, :]
        mask, bias = jax.tree.map(
            lambda x: jnp.take_along_axis(x, columns, -1, mode="clip"), (mask, bias)
        )
    seed = None if prob is None else dropout.seed(m.rng())
    keys = keys._replace(context=keys.context._replace(hidden_pairs=mask, seed=seed, prob=prob))
    return Attending(query, keys, bias)
