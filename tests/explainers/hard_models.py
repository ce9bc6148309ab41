"""Small models that are known to break attribution libraries, each with data to suit it."""

import copy
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from tdahub._randomness import seeded
from tdahub.store.tensors import save_checkpoint

CLASSES = 3


class Custom(nn.Module):
    """`forward(self, inputs)` over the given modules and parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def mlp(**kwargs):
    return nn.Sequential(nn.Linear(6, 7, **kwargs), nn.Tanh(), nn.Linear(7, CLASSES, **kwargs))


def head(width):
    return nn.Linear(width, CLASSES)


def flat(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), head(6))
    model[2].weight = model[0].weight
    return model


def tied_embedding():
    model = Custom(
        lambda m, x: m.out(m.embed(x).tanh().mean(1))[:, :CLASSES],
        embed=nn.Embedding(11, 4),
        out=nn.Linear(4, 11),
    )
    model.out.weight = model.embed.weight
    return model


def frozen():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), *mlp())
    for parameter in (model[0].weight, model[2].bias):
        parameter.requires_grad_(False)
    return model


def batch_norm():
    model = flat(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.5))
    model(torch.randn(9, 2, 6, 6) + 1)
    return model


def aliased():
    model = Custom(lambda m, x: m.out(x * m.hidden[0]), scale=vector(6), out=head(6))
    model.hidden = [model.scale]
    return model


def routed(model, inputs):
    """Each example goes through one expert; no example of the engine's sample uses `rare`."""
    hidden = inputs.clone()
    for expert, rows in ((model.common, inputs[:, 0] < 9), (model.rare, inputs[:, 0] >= 9)):
        if rows.any():
            hidden[rows] = expert(inputs[rows]).tanh()
    return model.out(hidden)


def vector(*shape):
    return nn.Parameter(torch.randn(shape))


def vectors(n):
    return torch.randn(n, 6)


def images(n):
    return torch.randn(n, 2, 6, 6)


def sequences(n):
    return torch.randn(n, 3, 6)  # as many positions as the engine's sample has examples


def tokens(n):
    return torch.randint(11, (n, 6))


def outliers(n):
    inputs = vectors(n)
    inputs[[1, 2, 5], 0] = 9
    return inputs


def text(n):
    return {"input_ids": tokens(n), "attention_mask": (torch.rand(n, 6) < 0.7).long()}


def masked_mean(model, input_ids, attention_mask):
    hidden = model.norm(model.embed(input_ids)) * attention_mask[..., None]
    return SimpleNamespace(logits=model.out(hidden.mean(1)))


def two(forward, width=6):
    return lambda: Custom(forward, inner=nn.Linear(6, 6), out=head(width))


MODELS = {
    "mlp": (mlp, vectors),
    "no_bias": (lambda: mlp(bias=False), vectors),
    "in_place_relu": (two(lambda m, x: m.out(m.inner(x).relu_())), vectors),
    "in_place_on_sequences": (two(lambda m, x: m.out(m.inner(x).relu_().mean(1))), sequences),
    "in_place_on_input": (two(lambda m, x: m.out(m.inner(x.mul_(2)).add_(x))), vectors),
    "called_twice": (two(lambda m, x: m.out(m.inner(m.inner(x).tanh()))), vectors),
    "tied": (tied, vectors),
    "tied_embedding": (tied_embedding, tokens),
    "frozen": (frozen, vectors),
    "unused_layer": (two(lambda m, x: m.out(x)), vectors),
    "weight_without_module": (two(lambda m, x: m.out(F.linear(x, m.inner.weight))), vectors),
    "weight_in_matmul": (two(lambda m, x: m.out(m.inner(x).tanh() @ m.inner.weight)), vectors),
    "faint_second_use": (two(lambda m, x: m.out(m.inner(x) + 1e-3 * m.inner.bias**2)), vectors),
    "aliased_parameter": (aliased, vectors),
    "scalar_parameter": (
        lambda: Custom(lambda m, x: m.out(x * m.t), t=vector(), out=head(6)),
        vectors,
    ),
    "weight_norm": (
        lambda: flat(nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), nn.PReLU()),
        vectors,
    ),
    "positions_first": (
        two(lambda m, x: m.out(m.inner(x.transpose(0, 1)).tanh().sum(0))),
        sequences,
    ),
    "positions_as_rows": (
        two(lambda m, x: m.out(m.inner(x.flatten(0, 1)).tanh().view(len(x), -1)), 18),
        sequences,
    ),
    "position_embedding": (
        lambda: Custom(
            lambda m, x: m.out((m.embed(x) + m.place(torch.arange(6))).tanh().mean(1)),
            embed=nn.Embedding(11, 4, sparse=True),
            place=nn.Embedding(6, 4),
            out=head(4),
        ),
        tokens,
    ),
    "dict_inputs": (
        lambda: Custom(
            masked_mean, embed=nn.Embedding(11, 4, padding_idx=0), norm=nn.LayerNorm(4), out=head(4)
        ),
        text,
    ),
    "routed": (
        lambda: Custom(routed, common=nn.Linear(6, 6), rare=nn.Linear(6, 6), out=head(6)),
        outliers,
    ),
    "convolutions": (
        lambda: flat(nn.Conv2d(2, 8, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 8, (2, 1))),
        images,
    ),
    "grouped_and_strided": (
        lambda: flat(
            nn.Conv2d(2, 4, 3, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
            nn.Tanh(),
            nn.Conv2d(4, 3, 2, stride=2, padding=(2, 1), dilation=2, bias=False),
        ),
        images,
    ),
    "paddings": (
        lambda: flat(
            nn.Conv2d(2, 2, (2, 3), padding="same"),
            nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(2, 1, 3, padding="valid"),
        ),
        images,
    ),
    "conv1d": (
        lambda: flat(
            nn.Conv1d(3, 6, 2, padding=1, groups=3), nn.Tanh(), nn.Conv1d(6, 2, 3, 2, 1, 2)
        ),
        sequences,
    ),
    "view_after_convolution": (
        lambda: Custom(
            lambda m, x: m.out(m.conv(x).view(len(x), -1)).squeeze(),
            conv=nn.Conv2d(2, 2, 4),
            out=head(18),
        ),
        images,
    ),
    "batch_norm_and_dropout": (batch_norm, images),
    "other_norms": (
        lambda: flat(
            nn.GroupNorm(1, 2),
            nn.Tanh(),
            nn.InstanceNorm2d(2, affine=True),
            nn.Tanh(),
            nn.LayerNorm([6, 6]),
            nn.RMSNorm(6),
        ),
        images,
    ),
    "attention": (lambda: flat(nn.TransformerEncoderLayer(6, 2, 4, batch_first=True)), sequences),
    "recurrent": (
        lambda: Custom(
            lambda m, x: m.out(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(6, 3, batch_first=True), out=head(3)
        ),
        sequences,
    ),
}


def rows(inputs, index):
    return {k: v[index] for k, v in inputs.items()} if isinstance(inputs, dict) else inputs[index]


def make_case(name, n=11, dtype=torch.float64):
    """Return a model in train mode, a list of `n` examples, and four queries with targets."""
    make_model, make_inputs = MODELS[name]
    with seeded(0):
        model, inputs, labels = make_model(), make_inputs(n + 4), torch.randint(CLASSES, (n + 4,))
        if isinstance(model, nn.Sequential):
            model(inputs)  # gives the lazy layers their sizes
    if torch.is_tensor(inputs) and inputs.is_floating_point():
        inputs = inputs.to(dtype)
    return SimpleNamespace(
        model=model.to(dtype),
        data=[(rows(inputs, i), int(labels[i])) for i in range(4, n + 4)],
        queries=(rows(inputs, slice(4)), labels[:4]),
    )


def save_history(model, folder, rates):
    """Save a differently perturbed copy of `model` for each learning rate: (copies, paths)."""
    models = [copy.deepcopy(model) for _ in rates]
    paths = [folder / f"{step}.safetensors" for step in range(len(rates))]
    with seeded(1):
        for each, path, rate in zip(models, paths, rates, strict=True):
            for parameter in each.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
            save_checkpoint(path, each, rate)
    return models, paths
