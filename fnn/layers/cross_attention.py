"""Attention from one sequence to another."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Probability, Size
from fnn.core.initializers import Initializer, KaimingUniform
from fnn.core.module import Module
from fnn.core.parts import Tree
from fnn.layers import attending, inputs, sequences
from fnn.layers.attending import Attending, Keys
from fnn.layers.dropout import active_prob
from fnn.layers.linear import Linear
from fnn.ops import dropout
from fnn.ops.attention import Context, Pattern

__all__ = ["CrossAttention"]


class CrossAttention(Config):
    """Attention from `x [..., T, d_model]` to `memory [..., S, d_context]`: `[..., T, d_model]`.

    `memory` is the second input or a side input. The only masks that it reads are
    `memory_mask_pad [..., S]`, and `memory_mask_attn [..., T, S]` or `[..., n_heads, T, S]`.

    In a stream, pass the memory with every chunk: it is projected once, and again if it changes.
    `initializer` defaults to Burn's, `KaimingUniform(d_head ** -0.5)`. `min_float` has no effect.
    """

    d_model: Size
    d_context: Size
    n_heads: Size
    n_heads_kv: Size
    d_head: Size
    _: KW_ONLY
    dropout: Probability = 0.1
    min_float: float = -1e4
    quiet_softmax: bool = False
    initializer: Initializer | None = None

    def __post_init__(self) -> None:
        attending.check_groups(self.n_heads, self.n_heads_kv)

    def _attention_fields(self) -> tuple[str, ...]:
        return ("dropout",)

    def parts(self) -> dict[str, Any]:
        initializer = self.initializer or KaimingUniform(self.d_head**-0.5)
        inner, shared = self.n_heads * self.d_head, self.n_heads_kv * self.d_head
        sizes = {
            "query": (self.d_model, inner),
            "key": (self.d_context, shared),
            "value": (self.d_context, shared),
            "output": (inner, self.d_model),
        }
        return {name: Linear(*size, initializer=initializer) for name, size in sizes.items()}

    def forward(
        self,
        m: Module,
        x: jax.Array,
        memory: jax.Array,
        *,
        memory_mask_pad: Any = None,
        memory_mask_attn: Any = None,
        dropout_prob: Any = None,
        attention_kernel: str = "auto",
    ) -> jax.Array:
        side = memory_mask_pad, memory_mask_attn, dropout_prob
        return m.output(self._attending(m, x, memory, *side).output(m, attention_kernel))

    def weights(
        self,
        m: Module,
        x: jax.Array,
        memory: jax.Array,
        *,
        memory_mask_pad: Any = None,
        memory_mask_attn: Any = None,
        dropout_prob: Any = None,
    ) -> jax.Array:
        """The weights `[..., n_heads, T, S]`, after dropout. `forward` emits them as "weights"."""
        side = memory_mask_pad, memory_mask_attn, dropout_prob
        return self._attending(m, x, memory, *side).weights()

    def _attending(
        self, m: Module, x: Any, memory: Any, mask_pad: Any, mask_attn: Any, prob: Any
    ) -> Attending:
        x = sequences.sequence(x, features=self.d_model)
        memory = sequences.sequence(memory, "memory", self.d_context)
        *batch, length, _ = memory.shape
        if x.shape[:-2] != tuple(batch):
            raise ShapeError(
                f"got the input {describe(x)} and the memory {describe(memory)}, "
                "wanted the same batch axes"
            )
        query = sequences.split_heads(m.query(x), self.n_heads)
        # `Precision` casts no side input, and the memory must not widen what it has narrowed.
        memory = memory.astype(query.dtype)
        if mask_pad is not None:
            mask_pad = inputs.mask(mask_pad, "memory_mask_pad", batch, [length])
            memory = jnp.where(mask_pad[..., None], 0, memory)
        unordered = (jnp.zeros((1,) * len(batch) + (n,), jnp.int32) for n in (x.shape[-2], length))
        context = Context(next(unordered), next(unordered), mask_pad)
        key, value, filled = self._projected(m, memory)
        keys = Keys(key, value, context, Pattern(quiet=self.quiet_softmax), length, filled=filled)
        prob = active_prob(m, self.dropout, prob)
        return attending.prepare(m, query, keys, prob, mask_attn, None, "memory_mask_attn")

    def _projected(self, m: Module, memory: jax.Array) -> tuple[Any, Any, int | None]:
        """The `key`, `value` and `filled` of `Keys`."""

        def project(name: str) -> jax.Array:
            return sequences.split_heads(m[name](memory), self.n_heads_kv)

        def stored(name: str) -> jax.Array:
            # Heads and positions share an axis, or XLA would put off the transpose to every step.
            return jax.lax.collapse(project(name).swapaxes(-3, -2), -3, -1)

        def empty(_: int) -> Tree:
            arrays = {name: jnp.zeros_like(stored(name)) for name in ("key", "value")}
            return arrays | {"fingerprint": jnp.uint32(0)}

        if (stream := m.stream(empty)) is None:
            return project("key"), project("value"), None
        (past, keep), (*batch, length, _) = stream, memory.shape
        wanted = [*past["key"].shape[:-2], past["key"].shape[-2] // self.n_heads_kv, self.d_context]
        if list(memory.shape) != wanted:
            raise ShapeError(f"got the memory {describe(memory)}, but init_cache saw {wanted}")
        fingerprint = dropout.fingerprint(memory)
        stale = fingerprint != past.pop("fingerprint")
        past = {name: sequences.sharded_like(old, stored(name)) for name, old in past.items()}

        def refreshed(past: Tree) -> Tree:
            # Reading the old arrays lets XLA write over them, so the other branch copies nothing.
            new = {name: sequences.for_buffer(stored(name), old) for name, old in past.items()}
            return jax.tree.map(functools.partial(jnp.where, stale), new, past)

        now = jax.lax.cond(stale, refreshed, lambda past: past, past)
        keep(now | {"fingerprint": fingerprint})
        shape = *batch, self.n_heads_kv, length, self.d_head
        return now["key"].reshape(shape), now["value"].reshape(shape), length
