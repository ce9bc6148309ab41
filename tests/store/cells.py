"""Code as a notebook runs it, and edits of it that must count."""

PRELUDE = """
import abc, argparse, dataclasses, enum, functools, logging, typing
from functools import partial
from random import shuffle
import numpy as np, pydantic, torch
from numpy.random import rand
from torch import nn
"""


def run_cell(source, scope=None):
    """Run `source` as ``__main__``, anew or again in `scope`, and return its globals."""
    scope = scope or {"__name__": "__main__"}
    exec(PRELUDE + source, scope)
    return scope


def reading(value):
    return f"VALUE = {value}\ndef f(): return VALUE"


# A cell that defines f, and two things that may stand for its @@.
EDITS = {
    "import_as": (
        "from sklearn.metrics.pairwise import @@ as kernel\ndef f(x): return kernel(x)",
        "linear_kernel",
        "laplacian_kernel",
    ),
    "written_dict": (
        "CONFIG = {'lr': @@}\ndef f(seed):\n CONFIG['seed'] = seed\n return CONFIG['lr']",
        "0.1",
        "0.2",
    ),
    "attribute_of_a_globals_name": ("lr = @@\ndef f(model): model.lr = lr", "0.1", "0.2"),
    "partial": (reading("partial(torch.cdist, p=@@)"), "1", "4"),
    "transformer_config": (
        "from transformers import GPT2Config\n" + reading("GPT2Config(n_layer=@@)"),
        "1",
        "2",
    ),
    "estimator": ("from sklearn.decomposition import PCA\n" + reading("PCA(@@)"), "2", "30"),
    "operator": ("def f(x): return x @@ 2", "+", "*"),
    "keyword": ("def f(x): return torch.sum(x, @@=1)", "dim", "keepdim"),
    "default": ("def f(x, *, by=@@): return x", "1", "1.0"),
    "helper": ("def g(): return lambda: @@\ndef f(): return g()", "1", "2"),
    "closure": ("def make(by): return lambda x: x * by\nf = make(@@)", "1", "2"),
    "by_name": ("def a(): return @@\ndef f(): return globals()['a']()", "1", "2"),
    "cached": ("@functools.cache\ndef g(): return @@\ndef f(): return g()", "1", "2"),
    "decorated": ("@torch.no_grad()\ndef f(): return @@", "1", "2"),
    "decorator": ("@torch.@@()\ndef f(): return 1", "no_grad", "enable_grad"),
    "set": (reading("{'a', 'b', 'c', ('d', @@)}"), "1", "2"),
    "set_literal": ("def f(x): return x in {'a', 'b', 'c', @@}", "'d'", "'e'"),
    "order": (reading("dict.fromkeys(@@)"), "'ab'", "'ba'"),
    "tensor": (reading("torch.zeros(5000).index_fill(0, torch.tensor(9), @@)"), "0", "1e-9"),
    "array": (reading("np.full(5000, @@)"), "0.0", "1e-9"),
    "generator": (reading("np.random.default_rng(@@)"), "0", "1"),
    "namespace": (reading("argparse.Namespace(lr=@@)"), "0.1", "0.2"),
    "layers": (reading("nn.Sequential(nn.Tanh(), nn.Dropout(@@))"), "0.1", "0.2"),
    "seeded_by_tdahub": ("def f(x): return shuffle(x), rand(@@), logging.root", "1", "2"),
    "base": ("class A(abc.ABC):\n by = @@\nclass f(A):\n def g(self): super().g()", "1", "2"),
    "property": ("class f:\n @functools.cached_property\n def g(self): return @@", "1", "2"),
    "class_in_a_function": ("def f():\n class Net(nn.Module):\n  by = @@\n return Net", "1", "2"),
    "slots": ("class A:\n __slots__ = ['x']\nf = A()\nf.x = @@", "1", "2"),
    "enum": ("class A(enum.Enum):\n X = @@\n" + reading("A.X"), "1", "2"),
    "generic": ("T = typing.TypeVar('T')\nclass f(typing.Generic[T]):\n by = @@", "1", "2"),
    "fitted": (
        "from sklearn.feature_extraction.text import TfidfVectorizer\n"
        + reading("TfidfVectorizer().fit(['one two', @@])"),
        "'three'",
        "'four'",
    ),
    "named_tuple": ("class f(typing.NamedTuple):\n x: int = @@", "1", "2"),
    "pydantic": ("class A(pydantic.BaseModel):\n x: int = @@\ndef f(): return A()", "1", "2"),
    "dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass A:\n x: int | None = 0\n"
        " y: list[int] = dataclasses.field(default_factory=lambda: [@@])\n" + reading("A()"),
        "1",
        "2",
    ),
}


def defined(name, which, before=""):
    cell, *choices = EDITS[name]
    return run_cell(before + cell.replace("@@", choices[which]))["f"]
