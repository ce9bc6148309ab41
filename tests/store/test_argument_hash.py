import dataclasses
import sys
import threading
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn

from tdahub.errors import CacheError
from tdahub.store.code_hash import hash_arguments

SCALE = 1


@dataclasses.dataclass
class Settings:
    rank: int


class Scaler:
    def __init__(self, by):
        self.by = by

    def apply(self, x):
        return x * self.by


def times(factor):
    return lambda x: x * factor


def linear(weight):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def samples():
    large = torch.zeros(5000)
    changed = large.index_fill(0, torch.tensor(2500), 1e-9)  # its repr is the same
    return [
        *(None, True, 1, 1.0, "1", "None", b"1", [1], [[1]], {"a": 1}, {"a": 2}, {1: 1}, {"1": 1}),
        *({"a", "b", "c"}, range(3), slice(3), torch.float32, torch.float64),
        *(large, changed, large.double(), large.view(50, 100), large.numpy(), changed.numpy()),
        *(
            np.array(["a"]),
            np.array(["b"]),
            torch.relu,
            torch.tanh,
            torch.Tensor.abs,
            torch.Tensor.neg,
        ),
        *(lambda x: x + 1, lambda x: x + 2, lambda x: x - 1, lambda x, y=1: x, lambda x, y=2: x),
        *(lambda x: x in {"a", "b", "c"}, lambda x: torch.sin(x), lambda x: torch.cos(x)),
        *(times(2), times(3), times(large), times(changed), partial(max, 1), partial(max, 2)),
        *(nn.functional.cross_entropy, nn.functional.mse_loss, np.sum, np.mean, np.sin, np.cos),
        *(nn.CrossEntropyLoss, nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="none")),
        *(linear(1), linear(2), linear(1).eval(), nn.Dropout(0.1), nn.Dropout(0.2)),
        *(nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Sequential(nn.Tanh(), nn.ReLU())),
        *(Settings(1), Settings(2), Scaler(1), Scaler(2), Scaler(1).apply, Scaler(2).apply),
        *(PCA(2), PCA(30), partial(torch.cdist, p=1), partial(torch.cdist, p=4)),
        *(torch.utils.data.TensorDataset(large), torch.utils.data.TensorDataset(changed)),
    ]


def hashes():
    return [hash_arguments({"value": value}) for value in samples()]


def test_values_that_behave_differently_have_different_hashes():
    found = hashes()
    assert [
        value for value, each in zip(samples(), found, strict=True) if found.count(each) > 1
    ] == []


def test_the_order_of_keys_and_the_strides_of_tensors_do_not_count():
    matrix = torch.arange(6.0).view(2, 3)
    first = {"a": {"x": 1, "y": np.float64(2)}, "b": matrix.T}
    second = {"b": matrix.T.contiguous(), "a": {"y": 2.0, "x": 1}}
    assert hash_arguments(first) == hash_arguments(second)


def test_a_function_changes_with_the_globals_that_it_reads(monkeypatch):
    arguments = {"function": lambda x: x * SCALE}
    before = hash_arguments(arguments)
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert hash_arguments(arguments) != before


def test_a_file_counts_by_content_and_not_by_place(tmp_path):
    for name, content in {"a": "1", "b": "1", "c": "2"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = (hash_arguments({"file": str(tmp_path / name)}) for name in "abc")
    assert a == b == hash_arguments({"file": tmp_path / "a"}) != c


def test_a_file_counts_by_content_inside_an_object_too(tmp_path):
    (file := tmp_path / "weights.txt").write_text("1")
    before = hash_arguments({"load": partial(open, str(file))})
    file.write_text("2")
    assert hash_arguments({"load": partial(open, str(file))}) != before


def test_plain_data_has_the_hash_that_format_1_gave_it():
    arguments = {
        "numbers": [None, True, 1, 0.5, np.float32(2), "a", b"a", (range(2), {3, 4})],
        "arrays": OrderedDict(b=torch.ones(2), a=np.arange(2), c=torch.float64),
        "library": [nn.functional.cross_entropy, nn.Linear],
    }
    assert hash_arguments(arguments) == (
        "9d9896e64cb9b1a3bc25b97d704f9407a3fda5abc89fb3334b7a481db74ee9bf"
    )


@pytest.mark.parametrize(
    "value", [threading.Lock(), (row for row in [1]), times(threading.Lock()), sys.prefix]
)
def test_what_cannot_be_seen_into_is_refused_by_name(value):
    with pytest.raises(CacheError, match=r"expl_kwargs\['thing'\] cannot be part of a cache key"):
        hash_arguments({"thing": [value]})
