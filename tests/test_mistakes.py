"""What newcomers get wrong, in the order of docs/mistakes.md. Each error says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn

KEY = jax.random.key(0)
X, SEQUENCES, IDS = np.ones((3, 4), "f"), np.ones((2, 3, 4), "f"), np.ones((2, 3), "i")
LINEAR, CONV, ATTENTION = fnn.Linear(4, 2), fnn.Conv2d(3, 4, 3), fnn.MultiHeadAttention(4, 2)
NET = fnn.Sequential(up=LINEAR, norm=fnn.BatchNorm(2), drop=fnn.Dropout(0.5))
LM = fnn.Sequential(embed=fnn.Embedding(9, 4), head=fnn.Linear(4, 9))
MSE, ENTROPY = fnn.Mse(), fnn.CrossEntropy()


def ones(*shape):
    return np.ones(shape, np.float32)


def params(model):
    return jax.tree.map(lambda x: ones(*x.shape), jax.eval_shape(model.init, KEY)[0])


def run(model, *inputs, **keywords):
    return model.apply(params(model), *inputs, **keywords)


def net(**keywords):
    return run(NET, X, state=NET.init_state(), **keywords)


def layer(**members):
    """The class of a layer with these members, and by default one child."""
    return type("Mine", (fnn.Config,), {"parts": lambda self: {"up": LINEAR}} | members)


def forward(method):
    return run(layer(forward=method)(), X)


def generate(ids=IDS, **options):
    return fnn.generate(LM, params(LM), ids, **options)


def mean(apply, params, state, batch, key):
    return apply(params, batch).mean(), (state, {})


def fit(model=LINEAR, loss=mean, batches=lambda step: X):
    return fnn.training.fit(model, optax.sgd(0.1), loss, batches, key=KEY, steps=1, progress=False)


class InPyTorchStyle(fnn.Config):
    def __init__(self, width):
        self.up = fnn.Linear(width, width)


class Counter(fnn.Config):
    def parts(self):
        return {"count": fnn.State(())}

    def forward(self, m, x):
        m.count += 1
        return x


BUILDING = {
    "misspelt field": (lambda: fnn.Linear(4, 2, bais=False), "Did you mean 'bias'?"),
    "PyTorch's field": (lambda: fnn.Linear(in_features=4), "one of 'bias', 'd_input', 'd_output'"),
    "no input size": (lambda: fnn.Linear(4), "needs the field 'd_output'"),
    "swapped sizes": (lambda: fnn.MultiHeadAttention(2, 8), "d_model=2, wanted a multiple of"),
    "class for layer": (lambda: fnn.Sequential(fnn.Relu), "call it to get an instance"),
    "function for layer": (lambda: fnn.Sequential(jax.nn.relu), "fnn.Lambda(function)"),
    "changed field": (lambda: setattr(LINEAR, "bias", False), "replace() gives a changed copy"),
}
CALLING = {
    "called config": (lambda: LINEAR(X), "use apply(params, x)"),
    "no key at init": (lambda: LINEAR.init(), "pass jax.random.key(0)"),
    "seed for key": (lambda: LINEAR.init(0), "such as jax.random.key(0)"),
    "swapped arguments": (lambda: LINEAR.apply(X, params(LINEAR)), "call apply(params, x)"),
    "init not unpacked": (lambda: LINEAR.apply(LINEAR.init(KEY), X), "params, apply = model.init"),
    "key by position": (lambda: run(LINEAR, X, KEY), "key=, state= and masks go by keyword"),
    "no key": (lambda: net(train=True), "drop (Dropout): needs a key: pass key="),
    "no state": (lambda: run(NET, X), "pass state=model.init_state()"),
    "state not unpacked": (lambda: MSE.apply({}, net(), X), "y, state = apply(...)"),
    "training=": (lambda: net(training=True), "Did you mean 'train'?"),
    "traced train": (lambda: jax.jit(net)(train=True), "apply.with_options(train=True)"),
}
ARRAYS = {
    "channels last": (lambda: run(CONV, ones(2, 8, 8, 3)), "use channels_last=True"),
    "no channel": (lambda: run(fnn.Conv2d(1, 4, 3), ones(2, 8, 8)), "x[:, None]"),
    "no Flatten": (lambda: run(fnn.Linear(12, 2), SEQUENCES), "Is a Flatten missing?"),
    "integer pixels": (lambda: run(CONV, ones(3, 8, 8).astype("u1")), ".astype('float32')"),
    "list": (lambda: run(LINEAR, [[1.0, 2.0, 3.0, 4.0]]), "must be made an array"),
    "float ids": (lambda: run(LM, X), "wanted integer ids"),
    "id too large": (lambda: run(LM, 9 * IDS), "got the id 9, wanted ids from 0 to 8"),
    "integer mask": (lambda: run(ATTENTION, SEQUENCES, mask_pad=IDS), "(attention_mask == 0)"),
    "additive mask": (lambda: run(ATTENTION, SEQUENCES, mask_attn=ones(3, 3)), "True hides"),
    "mask=": (lambda: run(ATTENTION, SEQUENCES, mask=IDS > 0), "'mask_pad'? True hides"),
    "attention_mask=": (
        lambda: run(ATTENTION, SEQUENCES, attention_mask=IDS),
        "'mask_pad'? True hides",
    ),
}
LOSSES = {
    "no params": (lambda: MSE.apply(X, X), "A loss's params are {}"),
    "labels first": (lambda: ENTROPY.apply({}, IDS, SEQUENCES), "apply({}, scores, labels)"),
    "broadcast": (lambda: MSE.apply({}, ones(3, 1), ones(3)), "wanted equal shapes"),
    "label -100": (lambda: ENTROPY.apply({}, SEQUENCES, -100 * IDS), "listed in pad_tokens"),
    "loss's arguments": (lambda: fit(loss=lambda p, x: 0.0), "(apply, params, state, batch, key)"),
    "loss's result": (lambda: fit(loss=lambda *a: mean(*a)[0]), "(loss, (state, metrics))"),
    "data for batches": (lambda: fit(batches=(X, X[:, 0])), "put it in a list"),
    "bad id in fit": (lambda: fit(LM, batches=[9 * IDS]), "embed (Embedding): got the id 9"),
}
WRITING = {
    "children in __init__": (lambda: InPyTorchStyle(4), "declares its children and state in parts"),
    "no annotation": (lambda: layer(width=3)(width=4), "Annotate it"),
    "array as part": (lambda: layer(parts=lambda _: {"w": X})(), "wanted a layer, Param or State"),
    "no m": (lambda: forward(lambda self, x: x), "Inputs come after self and m"),
    "self.up": (lambda: forward(lambda self, m, x: self.up(x)), "attributes of m, not of self"),
    "m.field": (lambda: forward(lambda self, m, x: m.width), "Fields are read from self"),
    "layer in forward": (lambda: forward(lambda self, m, x: fnn.Relu()(x)), "call m.name(x)"),
    "train argument": (lambda: forward(lambda self, m, x, train=False: x), "use m.train"),
    "assigned state": (lambda: run(Counter(), X, state={"count": 0.0}), "m.set('count', value)"),
}
TOOLS = {
    "dotted path": (lambda: fnn.split(params(NET), "up.bias"), "nearest paths are 'up/bias'"),
    "shape for input": (lambda: fnn.summary(LINEAR, (3, 4)), "jax.ShapeDtypeStruct((3, 4),"),
    "saved without state": (lambda: fnn.save("unwritten", NET, params(NET)), "Pass its state"),
    "not causal": (lambda: ATTENTION.init_cache(SEQUENCES, max_length=4), "without a causal mask"),
    "batch for prompt": (lambda: generate({"input_ids": IDS}), "batch['input_ids']"),
    "max_length=": (lambda: generate(max_length=9), "Did you mean 'max_new_tokens'?"),
    "sampling without key": (lambda: generate(temperature=1), "pass key="),
    "generate under jit": (lambda: jax.jit(generate)(IDS), "call generate outside jit"),
}
MISTAKES = BUILDING | CALLING | ARRAYS | LOSSES | WRITING | TOOLS


@pytest.mark.parametrize("name", MISTAKES)
def test_the_error_says_what_to_do(name):
    mistake, advice = MISTAKES[name]
    with pytest.raises((ValueError, TypeError, AttributeError)) as caught:
        mistake()
    assert advice in "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def test_padding_changes_the_output_only_under_an_inverted_mask():
    """The check that the page offers for a mistake which fnn cannot see."""
    weights, apply = ATTENTION.init(KEY)
    x, padding = jax.random.normal(KEY, (2, 3, 4)), np.arange(3)[None] >= np.array([[2], [1]])
    other = jnp.where(padding[..., None], 9.0, x)

    def ignores_padding(mask):
        a, b = (apply(weights, each, mask_pad=mask)[~padding] for each in (x, other))
        return np.allclose(a, b)

    assert ignores_padding(padding) and not ignores_padding(~padding)
