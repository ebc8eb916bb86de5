import jax
import numpy as np
import pytest

import fnn
from tests.parity import assert_matches, normal, torch

LAYERS = [fnn.Rnn, fnn.Gru, fnn.Lstm, fnn.BiRnn, fnn.BiGru, fnn.BiLstm]
SIZES = [1, 2, 5, 9], [7, 10, 13, 20], [3, 25, 33, 50]


def in_pytorch(config, lengths=None):
    """PyTorch's layer, on fnn's parameters and carries."""
    both = type(config).__name__.startswith("Bi")
    kind = getattr(torch.nn, type(config).__name__.removeprefix("Bi").upper())
    options = {"bias": config.bias, "batch_first": config.batch_first, "bidirectional": both}
    if config.hidden_activation == fnn.Relu():
        options["nonlinearity"] = "relu"
    layer = kind(config.d_input, config.d_hidden, **options).double()

    def run(params, x, carry=None):
        passes = {"": params["forwards"], "_reverse": params["backwards"]} if both else {"": params}
        weights = {
            f"{name}_{short}_l0{suffix}": value.t()
            for suffix, maps in passes.items()
            for short, long in (("ih", "input"), ("hh", "hidden"))
            for name, value in maps[long].items()
        }
        carry = jax.tree.map(lambda part: torch.stack(part.chunk(1 + both, -1)), carry)
        given = x
        if lengths is not None:
            given = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, config.batch_first, False)
        y, carry = torch.func.functional_call(layer, weights, (given, carry))
        if lengths is not None:
            total = x.shape[config.batch_first]
            y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, config.batch_first, 0, total)
        carry = jax.tree.map(lambda part: torch.cat(list(part), -1), carry)
        return (y, carry) if config.return_carry else y

    return run


def compare(config, batch, length, rng, padded, carried):
    shape = (batch, length) if config.batch_first else (length, batch)
    inputs, name = [normal(rng, *shape, config.d_input)], type(config).__name__
    if carried:
        hidden, cell = normal(rng, 2, batch, config.d_hidden * (1 + name.startswith("Bi")))
        inputs.append((hidden, cell) if "Lstm" in name else hidden)
    lengths = rng.integers(1, length + 1, batch) if padded else None
    side = {"mask_pad": np.arange(length) >= lengths[:, None]} if padded else {}
    assert_matches(config, in_pytorch(config, lengths), *inputs, **side)


@pytest.mark.parametrize(("layer", "width"), [(fnn.Rnn, 5), (fnn.Gru, 17), (fnn.BiLstm, 17)])
def test_padded_rows_with_a_carry(layer, width):
    compare(layer(3, width, return_carry=True), 4, 6, np.random.default_rng(0), True, True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_random_configs(seed):
    rng, layer = np.random.default_rng(seed), LAYERS[seed % 6]
    d_input, d_hidden, batch, length = rng.permutation(SIZES[seed // 6]).tolist()
    bias, batch_first, return_carry, padded, carried = (rng.random(5) < 0.6).tolist()
    config = layer(d_input, d_hidden, bias=bias, batch_first=batch_first, return_carry=return_carry)
    if "Rnn" in layer.__name__ and seed >= 6:
        config = config.with_hidden_activation("Relu")
    compare(config, batch, length, rng, padded, carried)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "length"), [(1, 3000), (40_000, 2)])
def test_long_and_tall(batch, length):
    config = fnn.Lstm(3, 64 if batch == 1 else 4)
    compare(config, batch, length, np.random.default_rng(0), False, False)


def by_steps(config, params, x):
    """Burn's formulas, for the fields that PyTorch lacks, with the activations of `BURN_ONLY`."""

    def gate(x):
        return (0.2 * x + 0.5).clamp(0, 1)

    def through(name, x, index):
        columns = slice(index * config.d_hidden, (index + 1) * config.d_hidden)
        return x @ params[name]["weight"][:, columns] + params[name]["bias"][columns]

    def both(index):
        return through("input", x[:, t], index) + through("hidden", h, index)

    def last(x):
        return torch.where(x > 0, x, params["hidden_activation"]["weight"] * x)

    h = c = torch.zeros(len(x), config.d_hidden, dtype=x.dtype)
    ys = {}
    for t in sorted(range(x.shape[1]), reverse=config.reverse):
        if isinstance(config, fnn.Lstm):
            c = (1 - gate(both(0))) * c + gate(both(0)) * torch.nn.functional.softsign(both(1))
            c = c.clamp(-config.clip, config.clip)
            h = gate(both(2)) * last(c)
        elif isinstance(config, fnn.Gru):
            new = last(through("input", x[:, t], 2) + through("hidden", gate(both(0)) * h, 2))
            h = ((1 - gate(both(1))) * new + gate(both(1)) * h).clamp(-config.clip, config.clip)
        else:
            h = last(both(0)).clamp(-config.clip, config.clip)
        ys[t] = h
    return torch.stack([ys[t] for t in sorted(ys)], 1)


BURN_ONLY = {
    fnn.Rnn: {"reverse": True},
    fnn.Gru: {"reset_after": False, "gate_activation": "HardSigmoid"},
    fnn.Lstm: {
        "input_forget": True,
        "gate_activation": "HardSigmoid",
        "cell_activation": "Softsign",
    },
}


@pytest.mark.parametrize("layer", BURN_ONLY)
@pytest.mark.parametrize("batch", [2, pytest.param(14, marks=pytest.mark.slow)])
def test_the_fields_that_only_burn_has(layer, batch):
    config = layer(3, 5, clip=0.3, hidden_activation=fnn.PRelu(5), **BURN_ONLY[layer])
    x = normal(np.random.default_rng(0), batch, 6, 3)
    assert_matches(config, lambda params, x: by_steps(config, params, x), x)
