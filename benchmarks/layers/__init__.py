"""Single layers, forward and backward. Each module here holds the `CASES` of one family."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fnn
from benchmarks import timing


@dataclasses.dataclass
class Case:
    """A layer in training, and its peers as functions of fnn's `(params, *inputs)`.

    `stock` also gets `key=`. `pytorch` may be a `torch.nn.Module` with weights of its own, or None.
    Each of `sizes` is the shape of one float input, or a function from a NumPy generator to inputs.
    """

    name: str
    layer: fnn.Config
    stock: Callable
    pytorch: Callable | None
    sizes: list


def draw(size):
    rng = np.random.default_rng(0)
    return size(rng) if callable(size) else (rng.standard_normal(size, np.float32),)


def jax_step(function, arrays):
    key, arrays = jax.random.key(0), jax.device_put(arrays)

    @jax.jit
    def run(arrays, key, dy):
        y, pull = jax.vjp(lambda arrays: function(*arrays, key=key), arrays)
        return y, [x for x in jax.tree.leaves(pull(dy)) if x.dtype != jax.dtypes.float0]

    return functools.partial(run, arrays, key, jnp.cos(jax.jit(function)(*arrays, key=key)))


def torch_step(function, arrays):
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"

    def tensor(x):
        x = torch.tensor(np.asarray(x), device=device)
        return x.long() if x.dtype == torch.int32 else x.requires_grad_(x.is_floating_point())

    tensors = jax.tree.map(tensor, arrays)
    variables = jax.tree.leaves(tensors)
    if isinstance(function, torch.nn.Module):
        tensors = tensors[1:]
        variables = [*function.to(device).parameters(), *jax.tree.leaves(tensors)]
    variables = [x for x in variables if x.requires_grad]

    def forward():
        return jax.tree.leaves(function(*tensors))[0]

    dy = forward().detach().cos()

    def run():
        torch.autograd.grad(forward(), variables, dy, allow_unused=True)
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def compare(case, inputs):
    """Seconds for fnn, for stock JAX and, if it has the layer, for PyTorch."""
    params, apply = case.layer.init(jax.random.key(0))
    state, arrays = case.layer.init_state(), (params, *inputs)

    def ours(params, *inputs, key):
        return apply(params, *inputs, train=True, key=key, state=state)[0]

    steps = [jax_step(ours, arrays), jax_step(case.stock, arrays)]
    steps += [torch_step(case.pytorch, arrays)] if case.pytorch else []
    return timing.in_turns(steps, rounds=3, budget=0.05)
