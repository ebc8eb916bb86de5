"""Values and gradients beside PyTorch, which runs in float64."""

import jax
import numpy as np

from fnn.testing import assert_close
from tests import needs

torch = needs.library("torch")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_params(config, rng):
    """Initial parameters plus noise, so that no bias is zero and no gain is one."""
    params = jax.device_get(config.init(jax.random.key(0))[0])
    return jax.tree.map(lambda x: x + normal(rng, *x.shape) * np.float32(x.std() or 1) / 3, params)


def assert_matches(config, reference, *inputs, params=None, tolerance=1e-4, **side):
    """Compares `apply(params, *inputs, **side)` with `reference(params, *inputs)` on tensors.

    With `state=`, only the output is compared.
    """
    rng = np.random.default_rng(0)
    params = random_params(config, rng) if params is None else params
    leaves, structure = jax.tree.flatten((params, *inputs))
    moving = [i for i, x in enumerate(leaves) if np.issubdtype(x.dtype, np.floating)]
    wide = {"f": np.float64, "i": np.int64, "u": np.int64, "b": bool}
    tensors = [torch.tensor(np.asarray(x, wide[x.dtype.kind])) for x in leaves]
    variables = [tensors[i].requires_grad_() for i in moving]
    wanted = jax.tree.leaves(reference(*structure.unflatten(tensors)))
    cotangents = [np.asarray(normal(rng, *y.shape)) for y in wanted]
    total = sum((y * torch.tensor(dy)).sum() for y, dy in zip(wanted, cotangents, strict=True))
    gradients = torch.autograd.grad(total, variables, allow_unused=True, materialize_grads=True)

    @jax.jit
    def ours(leaves, cotangents):
        def run(moved):
            merged = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
            y = config.apply(*structure.unflatten(merged.values()), **side)
            return jax.tree.leaves(y[0] if "state" in side else y)

        y, pull = jax.vjp(run, [leaves[i] for i in moving])
        return y, pull(cotangents)[0]

    y, got = ours(leaves, cotangents)
    assert_close(y, [x.detach().numpy() for x in wanted], "output", tolerance)
    assert_close(got, [x.numpy() for x in gradients], "gradient", tolerance)
