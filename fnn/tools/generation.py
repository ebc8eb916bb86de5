"""Generates tokens from any model that streams."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core import keys
from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe, suggest
from fnn.core.fields import Count, NonNegative, Probability, Require, Size
from fnn.core.parts import Tree
from fnn.core.signatures import RESERVED
from fnn.core.value import Value
from fnn.layers.wrappers import Repeat
from fnn.ops.sampling import sample
from fnn.tools import prompts, streaming
from fnn.tools.surgery import layers, unroll
from fnn.tools.trees import require_model

__all__ = ["generate", "generate_steps"]

MAX_NEW_TOKENS = 2**20


def generate(
    model: Config, params: Tree, ids: Any, max_new_tokens: int = 64, **options: Any
) -> jax.Array:
    """The prompt `ids [batch, time]` followed by new tokens: `[batch, time + max_new_tokens]`.

    The model maps ids to logits `[batch, time, classes]`. Call this outside `jit`. The options:

    - `temperature`, with `key`, samples where the default is greedy. `top_k` and `top_p` narrow it.
    - `stop_tokens` end a row, which keeps the token and is then filled with `pad_token`. They
      default to the model's field of that name, and `pad_token` to the first of them.
    - `mask_pad`, or a tokenizer's `attention_mask`, marks padding on either side.
    - `cache_length` rounds the cache up to a multiple of that many tokens, and reads the prompt in
      chunks of one size. Prompts that grow, as in a chat, then share one compilation.
    - `state` holds trained statistics. Any other keyword is a side input, such as `memory`.

    >>> model = fnn.Sequential(fnn.Embedding(9, 4), fnn.Linear(4, 9))
    >>> params, _ = model.init(jax.random.key(0))
    >>> fnn.generate(model, params, [[1, 2]], max_new_tokens=3).shape
    (1, 5)
    """
    run = _Run(model, params, ids, max_new_tokens, **options)
    return jax.device_put(np.concatenate([np.asarray(ids, np.int32), run.until(max_new_tokens)], 1))


def generate_steps(
    model: Config, params: Tree, ids: Any, max_new_tokens: int = 64, **options: Any
) -> Iterator[np.ndarray]:
    """The new tokens of `generate` as they come, each `[batch]`, until every row has stopped."""
    run = _Run(model, params, ids, max_new_tokens, **options)

    def steps() -> Iterator[np.ndarray]:
        for count in range(1, max_new_tokens + 1):
            yield run.until(count)[:, -1]
            if np.asarray(run.carry.stopped).all():
                break

    return steps()


class Generation(Value):
    """The options that shape the new tokens, checked as a layer's fields are."""

    max_new_tokens: Annotated[Count, Require(lambda n: n <= MAX_NEW_TOKENS, "at most 2**20")]
    _: KW_ONLY
    temperature: NonNegative = 0.0
    top_k: Size | None = None
    top_p: Annotated[Probability, Require(lambda p: p > 0, "a number above 0")] | None = None
    stop_tokens: Sequence[Count] | Count | None = None
    pad_token: int | None = None
    cache_length: Size | None = None

    def __post_init__(self) -> None:
        if not self.temperature and (self.top_k or self.top_p):
            raise ConfigError("top_k and top_p narrow sampling: pass a temperature above 0 too")


class _Carry(NamedTuple):
    cache: Tree
    last: Any  # [batch]: the token to read next
    tokens: Any  # [batch, room]
    steps: Any
    stopped: Any  # [batch]
    failed: Any


class _Run:
    """A prompt that has been read, and the compiled loop that continues it."""

    def __init__(
        self,
        model: Config,
        params: Tree,
        ids: Any,
        max_new_tokens: int,
        *,
        key: Any = None,
        state: Tree | None = None,
        mask_pad: Any = None,
        attention_mask: Any = None,
        **side: Any,
    ) -> None:
        require_model(model)
        own = {name: side.pop(name) for name in Generation(0)._values() if name in side}
        options = Generation(max_new_tokens, **own)
        known = model._side_names.union(RESERVED, streaming.PER_POSITION, streaming.PER_PAIR)
        for name in side.keys() - known:
            meant = "max_new_tokens" if name == "max_length" else name  # as in transformers
            hint = suggest(meant, [*options._values(), "key", "state", "attention_mask"])
            raise ConfigError(f"neither generate nor a layer takes the keyword {name!r}. {hint}")
        if options.temperature and key is None:
            raise ConfigError("sampling needs a key: pass key=jax.random.key(...)")
        for name in side.keys() & {*streaming.PER_POSITION, *streaming.PER_PAIR}:
            raise ConfigError(f"{name} has no entries for the new tokens: generate cannot take it")
        ids, padding = prompts.checked(ids, mask_pad, attention_mask)
        prompts.require_room(model, ids.shape[1], max_new_tokens)
        stops: Any = options.stop_tokens
        stops = layers(model)[""]._values().get("stop_tokens") if stops is None else stops
        stops = np.array(() if stops is None else stops, np.int32, ndmin=1)
        pad = next(iter(stops), 0) if options.pad_token is None else options.pad_token
        state = state or {}
        if any(isinstance(layer, Repeat) for layer in layers(model, (Repeat,)).values()):
            # Or the loop would slice every stacked weight again for each token.
            stacked = model
            model, params, state = unroll(model, params, state)
            model = stacked._programs.setdefault("unrolled", model)

        # Kept with the model's other programs, so that redefined user code is never reused.
        kept = model._programs.setdefault("generate", {})
        if not kept:  # each partial is a new function, with a compilation cache of its own
            may_pad = prompts.skips_padding(model, params, state, ids, side)
            read = jax.jit(functools.partial(_read, model), donate_argnums=2)
            decode = jax.jit(functools.partial(_decode), static_argnums=2, donate_argnums=4)
            kept.update(may_pad=may_pad, read=read, decode=decode)
        if padding.any() and not kept["may_pad"]:
            raise ConfigError("got a padded prompt, but a layer of the model ignores mask_pad")

        # The loop reads the last token itself, so these passes need no logits.
        unit = options.cache_length
        sizes = prompts.chunk_sizes(model, ids.shape[1] - 1, kept["may_pad"], even=bool(unit))
        extra = ((0, 0), (sum(sizes) + 1 - ids.shape[1], 0))
        chunks, padding = np.pad(ids, extra, "edge"), np.pad(padding, extra, constant_values=True)
        dtype = jnp.result_type(*jax.tree.leaves(params), 1.0)
        room = prompts.rounded(max_new_tokens)
        length = prompts.rounded(sum(sizes)) + room
        if unit:
            length = -(-(sum(sizes) + room) // unit) * unit
        cache = model.init_cache(ids[:, -1:], max_length=length, state=state, dtype=dtype, **side)
        trained = {id(x) for x in jax.tree.leaves(state)}  # the caller's, so not to be donated
        cache = jax.tree.map(lambda x: jnp.copy(x) if id(x) in trained else x, cache)
        apply = model.apply.with_options(**side)
        for stop, size in zip(np.cumsum(sizes, dtype=int), sizes, strict=True):
            part = np.s_[:, stop - size : stop]
            cache = kept["read"](apply, params, cache, chunks[part], padding[part])

        seed = keys.seed(key) if options.temperature else None
        numbers = seed, options.temperature, options.top_p, stops
        tokens, stopped = np.full((len(ids), room), pad, np.int32), np.zeros(len(ids), bool)
        self.carry = _Carry(cache, ids[:, -1], tokens, np.int32(0), stopped, np.False_)
        self._decode = functools.partial(kept["decode"], apply, params, options.top_k, numbers)
        self._full_pass = functools.partial(apply, params, ids, state=state)

    def until(self, count: int) -> np.ndarray:
        """The first `count` new tokens."""
        self.carry = self._decode(self.carry, np.int32(count))
        if np.asarray(self.carry.failed):
            self._full_pass()  # raises if the prompt is at fault, and names the layer
            raise ShapeError(
                f"the logits of new token {self.carry.steps} hold NaN or no finite maximum"
            )
        return np.array(self.carry.tokens)[:, :count]


def _read(model: Config, apply: Any, params: Tree, cache: Tree, ids: Any, padding: Any) -> Tree:
    return apply(params, ids, state=cache, **prompts.masked(model, padding))[1]


def _decode(
    apply: Any, params: Tree, top_k: Any, numbers: Any, carry: _Carry, count: Any
) -> _Carry:
    seed, temperature, top_p, stops = numbers

    def step(carry: _Carry) -> _Carry:
        logits, cache = apply(params, carry.last[:, None], state=carry.cache)
        if getattr(logits, "shape", ())[:-1] != (len(carry.last), 1):
            raise ShapeError(
                f"got {describe(logits)} from the model, wanted [batch, time, classes]"
            )
        logits = logits[:, 0]
        if seed is None:
            token = logits.argmax(-1)
        else:
            token = sample(logits, jax.random.fold_in(seed, carry.steps), temperature, top_k, top_p)
        # A row that has stopped reads its stop token again, because the pad token may be no id.
        token = jnp.where(carry.stopped, carry.last, token.astype(jnp.int32))
        column = jnp.where(carry.stopped, carry.tokens[:, carry.steps], token)
        usable = (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)
        return _Carry(
            cache,
            token,
            jax.lax.dynamic_update_index_in_dim(carry.tokens, column, carry.steps, 1),
            carry.steps + 1,
            carry.stopped | (token[:, None] == stops[None]).any(-1),
            ~(usable | carry.stopped).all(),
        )

    return jax.lax.while_loop(
        lambda carry: (carry.steps < count) & ~carry.stopped.all() & ~carry.failed, step, carry
    )
