"""A copy runs its own weights, however the original was wrapped."""

import threading
import warnings
from functools import partial, wraps
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from tdahub.errors import ConfigError
from tdahub.models.isolation import isolated


def closure(model):
    inner = model.forward
    model.forward = wraps(inner)(lambda x: 2 * inner(x))


def compiled(model):
    model.forward = torch.compile(model.forward, backend="eager")


def wrapped_and_compiled(model):
    closure(model)
    compiled(model)
    closure(model)


def compiled_block(model):
    model[0] = torch.compile(model[0], backend="eager")


def hook(model):
    model[1].register_forward_hook(lambda _, __, out: out + model[0].bias)


def default_argument(model):
    model[1].register_forward_hook(lambda _, __, out, *, bias=model[0].bias: out + bias)


def notebook(model):
    scope = {"model": model, "old": model.forward}
    exec("def helper(x): return [old(x) for _ in 'a'][0]\nnew = lambda x: helper(x)", scope)
    model.forward = scope["new"]


def through_an_object(model):
    owner = SimpleNamespace(model=model, lock=threading.Lock())
    model[1].register_forward_hook(lambda _, __, out: out * owner.model[0].bias)


def method(model):
    inner = partial(model[0].forward)
    model[0].forward = MethodType(lambda self, x: inner(x) + self.bias, model[0])


def shared_store(model):
    store = model[2].store = {}
    model[0].register_forward_hook(lambda _, __, out: store.update(skip=out))
    model[2].register_forward_pre_hook(lambda self, args: args[0] + self.store["skip"])


def weight_norm(model):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nn.utils.weight_norm(model[0])


def kept_activation(model):
    model.kept = {"features": [model[0](torch.ones(3))]}


CHANGES = [
    *(closure, compiled, wrapped_and_compiled, compiled_block, hook, default_argument),
    *(notebook, through_an_object, method, shared_store, weight_norm, kept_activation),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_copy_has_the_same_gradients_and_never_runs_the_original(change):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    change(model)
    with torch.compiler.set_stance("force_eager"):
        expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        twin = isolated(isolated(model))
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        found = torch.autograd.grad(twin(x).sum(), list(twin.parameters()))
    torch.testing.assert_close(found, expected)
    assert twin.state_dict().keys() == model.state_dict().keys()


def test_what_cannot_be_copied_is_named():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be copied .*lock.* state_dict"):
        isolated(model)
