"""The workloads in PyTorch, with channels-last memory, fused AdamW and fused attention."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import CLASSES, Cnn, Mlp, Recurrent, ResNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # as JAX does by default


def mlp(w):
    hidden = [(nn.Linear(*pair), nn.ReLU(True)) for pair in itertools.pairwise(w.widths)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(w.widths[-1], CLASSES))


def cnn(w):
    layers = []
    for pair in itertools.pairwise((1, *w.channels)):
        layers += [
            nn.Conv2d(*pair, w.kernel, padding=w.kernel // 2),
            nn.ReLU(True),
            nn.MaxPool2d(2),
        ]
    head = nn.Linear(w.features, w.hidden), nn.ReLU(True), nn.Linear(w.hidden, CLASSES)
    return nn.Sequential(*layers, nn.Dropout(w.dropout), nn.Flatten(), *head)


def units(chain):
    layers = []
    for u in chain:
        layers += [nn.Conv2d(*u[:4], padding=u.kernel // 2, groups=u.groups, bias=False)]
        layers += [nn.BatchNorm2d(u.channels_out)] + [nn.ReLU(True)] * u.relu
    return nn.Sequential(*layers)


class Residual(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.body, self.shortcut, self.relu = units(block.body), units(block.shortcut), block.relu

    def forward(self, x):
        x = self.body(x) + self.shortcut(x)
        return x.relu_() if self.relu else x


def resnet(w):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(w.features, CLASSES)
    return nn.Sequential(units([w.stem]), *map(Residual, w.blocks), *head)


class Lstm(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.body = nn.LSTM(w.width, w.width, 2, batch_first=True)
        self.head = nn.Linear(w.width, CLASSES)

    def forward(self, x):
        return self.head(self.body(x)[0][:, -1])


class Block(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.w, self.norm_1 = w, nn.LayerNorm(w.width)
        self.projections = nn.ModuleList(nn.Linear(w.width, w.width) for _ in range(3))
        self.output = nn.Sequential(nn.Linear(w.width, w.width), nn.Dropout(w.dropout))
        inner = nn.LayerNorm(w.width), nn.Linear(w.width, w.d_ff), nn.GELU(), nn.Dropout(w.dropout)
        self.pwff = nn.Sequential(*inner, nn.Linear(w.d_ff, w.width), nn.Dropout(w.dropout))

    def forward(self, x, mask):
        h = self.norm_1(x)
        heads = [p(h).unflatten(-1, (self.w.heads, -1)).transpose(1, 2) for p in self.projections]
        prob = self.w.dropout * self.training
        h = functional.scaled_dot_product_attention(*heads, mask, prob, is_causal=mask is None)
        x = x + self.output(h.transpose(1, 2).flatten(2))
        return x + self.pwff(x)


class Transformer(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.embed = nn.Embedding(w.vocabulary, w.width) if w.vocabulary else nn.Identity()
        self.layers = nn.ModuleList(Block(w) for _ in range(w.layers))
        self.norm, self.head = nn.LayerNorm(w.width), nn.Linear(w.width, w.vocabulary or CLASSES)

    def forward(self, x, pad=None):
        x, mask = self.embed(x), None if pad is None else ~pad[:, None, None, :]
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(self.norm(x) if pad is None else self.norm(x)[:, 0])


class Run:
    """The counterpart of `benchmarks.runs.JaxRun`."""

    temporaries = None

    def __init__(self, w, batch):
        self.w, self.batch = w, batch

    def build(self):
        build = {Mlp: mlp, Cnn: cnn, ResNet: resnet, Recurrent: Lstm}.get(type(self.w), Transformer)
        self.model = build(self.w).to(DEVICE, memory_format=torch.channels_last)
        batch = {name: torch.as_tensor(x, device=DEVICE) for name, x in self.batch.items()}
        self.labels = batch.pop("y").long().flatten()
        layout = [torch.preserve_format, torch.channels_last]
        self.inputs = [x.to(memory_format=layout[x.ndim == 4]) for x in batch.values()]

    def loss(self):
        return functional.cross_entropy(self.model(*self.inputs).flatten(0, -2), self.labels)

    def training_step(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, weight_decay=1e-4, fused=True)

        def step():
            optimizer.zero_grad()
            self.loss().backward()
            optimizer.step()
            self.wait()

        return step

    def inference_step(self):
        self.model.eval()

        @torch.inference_mode()
        def step():
            self.model(*self.inputs)
            self.wait()

        return step

    def wait(self):
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def loss_with(self, arrays, train):
        arrays, model = iter(arrays), self.model.train(train)
        torch.backends.cuda.matmul.allow_tf32 = False
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for name, parameter in model.named_parameters():
                x = 0 * parameter if "bias_hh" in name else torch.tensor(next(arrays))
                parameter.copy_(x.T if x.ndim == 2 and "embed" not in name else x)
            return self.loss().item()
