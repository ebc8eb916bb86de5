"""Compiles the training step of a 7-billion-parameter model for 64 simulated devices.

Nothing is allocated: the step is lowered from shapes, and XLA reports its memory per device.
Run `python -m benchmarks.large_model`.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import optax

import fnn

WIDTH, HIDDEN, HEADS, LAYERS, VOCABULARY = 4096, 11008, 32, 32, 32000
BATCH, LENGTH = 64, 2048

KINDS = {"explicit": jax.sharding.AxisType.Explicit, "auto": jax.sharding.AxisType.Auto}
LAYOUTS = {
    "fully sharded": ((64, 1), [fnn.fully_sharded("data")]),
    "fully sharded and tensor-parallel": (
        (16, 4),
        [fnn.tensor_parallel("model"), fnn.fully_sharded("data")],
    ),
}


class LanguageModel(fnn.Config):
    """The sizes of Llama 2 7B. Its `forward` gives the loss."""

    def parts(self):
        causal, rotary = fnn.AttentionMask.Causal, fnn.Rotary(LENGTH, WIDTH // HEADS)
        attention = fnn.MultiHeadAttention(WIDTH, HEADS, dropout=0, mask=causal, rotary=rotary)
        gated = fnn.Sequential(fnn.SwiGlu(WIDTH, HIDDEN), fnn.Linear(HIDDEN, WIDTH, bias=False))
        norm = fnn.RmsNorm(WIDTH)
        layer = fnn.TransformerEncoderLayer(attention, gated, norm, norm, fnn.Dropout(0), True)
        return {
            "embed": fnn.Embedding(VOCABULARY, WIDTH),
            "layers": fnn.Repeat(fnn.Remat(layer), LAYERS),
            "norm": norm,
            "head": fnn.Linear(WIDTH, VOCABULARY, bias=False),
            "loss": fnn.CrossEntropy(),
        }

    def forward(self, m, ids):
        return m.loss(m.head(m.norm(m.layers(m.embed(ids[:, :-1])))), ids[:, 1:])


def placed(shapes, shardings):
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)


def measure(layout, kind):
    sizes, rules = LAYOUTS[layout]
    mesh = jax.make_mesh(sizes, ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))
    model, optimizer = fnn.Precision(LanguageModel(), "bfloat16"), optax.adamw(3e-4)

    def step(params, opt, ids):
        loss, gradients = jax.value_and_grad(model.apply)(params, ids)
        updates, opt = optimizer.update(gradients, opt, params)
        return optax.apply_updates(params, updates), opt, loss

    shardings = fnn.shardings(model, mesh, *rules)
    params = placed(jax.eval_shape(model.init, jax.random.key(0))[0], shardings)
    opt = jax.eval_shape(optimizer.init, params)
    opt = placed(opt, opt_shardings := fnn.shardings_like(opt, params))
    with jax.set_mesh(mesh):
        ids = jax.ShapeDtypeStruct((BATCH, LENGTH + 1), jnp.int32, sharding=jax.P("data"))
        jitted = jax.jit(
            step, donate_argnums=(0, 1), out_shardings=(shardings, opt_shardings, None)
        )
        memory = jitted.lower(params, opt, ids).compile().memory_analysis()
    return {
        "layout": layout,
        "mesh": "{} x {}, {}".format(*sizes, kind.name.lower()),
        "parameters": sum(x.size for x in jax.tree.leaves(params)),
        "held": memory.argument_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object per row")
    parser.add_argument("--axes", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 64)
    for layout in LAYOUTS:
        for kind in map(KINDS.get, options.axes):
            row = measure(layout, kind)
            held, temporary = row["held"] / 2**30, row["temporary"] / 2**30
            text = (
                f"{layout} ({row['mesh']}): {row['parameters']:,} parameters; per device, "
                f"{held:.2f} GiB held and {temporary:.1f} GiB temporary"
            )
            print(json.dumps(row) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
