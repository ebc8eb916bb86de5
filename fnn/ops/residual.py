"""A fence across a residual stream."""

import jax

from fnn.ops.norm import MIN_ELEMENTS
from fnn.ops.tuning import Tuned, is_large, sealed


def fenced(x: jax.Array) -> jax.Array:
    """`x` itself. On a CPU it is written to memory here, and so is its gradient.

    XLA would otherwise compute the whole chain of residual sums again inside each consumer, so that
    the time to run and to compile grows with the square of the depth. Larger arrays need no
    fence, as their norms are sealed.
    """
    return x if is_large(x.size, MIN_ELEMENTS) else _tuned(None, x)


def plain(_: None, x: jax.Array) -> jax.Array:
    return x


_copy = sealed(plain)
_tuned = Tuned(plain, lambda _, x: (_copy(_, x), []), lambda _, *rest: [_copy(_, rest[-1])])
