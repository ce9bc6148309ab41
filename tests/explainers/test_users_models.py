"""Models as training leaves them give a plain model's scores, or a message with the remedy."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from tdahub._randomness import seeded
from tdahub.errors import ExplainerError
from tdahub.explainers import EKFAC, GradDot, RepresenterPoints, Similarity, TracIn
from tdahub.gradients.twin import checksums
from tests.explainers.naive import assert_close


class Net(nn.Module):
    def __init__(self, call=lambda m, x: m.head(m.body(x))):
        super().__init__()
        with seeded(0):
            self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
            self.head = nn.Linear(8, 3)
        self.call = call

    def forward(self, x):
        return self.call(self, x)


X, Y = torch.randn(12, 6, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
DATA = TensorDataset(X, Y)


def in_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.head(m.body(x)).float()


def changed(change):
    model = Net()
    model.forward = change(model.forward)
    return model


MODELS = {
    "autocast": lambda: Net(in_autocast),
    "autocast_around": lambda: changed(torch.autocast("cpu", torch.bfloat16)),
    "compiled_forward": lambda: changed(lambda f: torch.compile(f, backend="eager")),
    "compiled": lambda: torch.compile(Net(), backend="eager"),
    "reentrant": lambda: Net(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=True))),
    "recomputed": lambda: Net(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=False))),
    "dict": lambda: Net(lambda m, x: {"logits": m.head(m.body(x)), "loss": None}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("cls", [GradDot, EKFAC, Similarity, RepresenterPoints])
def test_what_only_saves_time_or_memory_changes_no_score(cls, name):
    found = cls(MODELS[name](), DATA).explain(X, Y)
    assert_close(found, cls(Net(), DATA).explain(X, Y), 1e-5)
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


@pytest.mark.parametrize("cls", [GradDot, EKFAC, Similarity, RepresenterPoints])
def test_the_callers_autocast_changes_no_score(cls):
    plain = cls(Net(), DATA)
    with torch.autocast("cpu", torch.bfloat16):
        explainer = cls(Net(), DATA)
        found = explainer.explain(X, Y), explainer.self_influence()
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(found[0], plain.explain(X, Y))
    assert torch.equal(found[1], plain.self_influence())


def test_a_copy_that_reaches_the_original_is_refused():
    model = Net()
    head = weakref.ref(model.head)
    model.call = lambda m, x: head()(m.body(x))
    with pytest.raises(ExplainerError, match="still uses the original's head.weight"):
        GradDot(model, DATA)


def test_parameters_that_no_gradient_reaches_are_refused():
    model = Net(lambda m, x: m.head(m.body(x).detach().requires_grad_()))
    with pytest.raises(ExplainerError, match="no gradient in the chosen parameters"):
        GradDot(model, DATA, layers="body")


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_a_quantized_layer_is_refused():
    model = torch.ao.quantization.quantize_dynamic(Net(), {"head"})
    with pytest.raises(ExplainerError, match="head is quantized"):
        GradDot(model, TensorDataset(X[:1], Y[:1]))


def test_a_stream_that_refills_one_buffer_keeps_its_rows():
    buffer = torch.empty(6)
    stream = ((buffer.copy_(x), y) for x, y in DATA)
    assert_close(GradDot(Net(), stream).explain(X, Y), GradDot(Net(), DATA).explain(X, Y), 1e-5)


def test_probabilities_are_refused_and_their_logarithms_are_logits():
    with pytest.raises(ExplainerError, match="Remove its last softmax"):
        GradDot(nn.Sequential(Net(), nn.Softmax(1)), DATA)
    with pytest.raises(ExplainerError, match="Remove its last softmax"):
        GradDot(Net(lambda m, x: m.head(m.body(x)).bfloat16().softmax(1).float()), DATA)
    found = GradDot(nn.Sequential(Net(), nn.LogSoftmax(1)), DATA).explain(X, Y)
    assert_close(found, GradDot(Net(), DATA).explain(X, Y), 1e-5)


def test_complex_weights_are_refused_unless_frozen_and_then_stay_whole():
    def mixed(m, x):
        return torch.fft.irfft(torch.fft.rfft(x) * m.filter)

    model = Net(lambda m, x: m.head(m.body(mixed(m, x))))
    model.filter = nn.Parameter(torch.tensor([1, 2j, 1 - 1j, 3]))
    with pytest.raises(ExplainerError, match="filter is complex.*Freeze"):
        GradDot(model, DATA)
    model.filter.requires_grad_(False)
    inputs = mixed(copy.deepcopy(model), X)
    expected = GradDot(Net(), TensorDataset(inputs, Y)).explain(inputs, Y)
    assert_close(GradDot(model, DATA).explain(X, Y), expected, 1e-5)


@pytest.mark.parametrize("cls", [GradDot, Similarity])
def test_random_augmentation_is_refused(cls):
    class Flipped(list):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x.flip(0) if torch.rand(()) < 0.5 else x, y

    with pytest.raises(ExplainerError, match="Leave out the random augmentation"):
        cls(Net(), Flipped(DATA))


def frozen_body():
    model = Net()
    model.body.requires_grad_(False)
    return model


@pytest.mark.parametrize("cls", [GradDot, EKFAC, Similarity, RepresenterPoints])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_weights_are_shared_and_a_later_change_to_them_is_refused(cls, dtype):
    model = frozen_body().to(dtype)
    explainer = cls(model, DATA)
    twin = (explainer.gradients.network if cls in (GradDot, EKFAC) else explainer._network).model
    assert twin.body[0].weight.data_ptr() == model.body[0].weight.data_ptr()
    expected = explainer.explain(X, Y)
    model.head.weight.data += 1
    assert explainer.explain(X, Y).equal(expected)
    model.body[0].weight.data[0, 0] += 1  # as merging an adapter does, which autograd cannot see
    with pytest.raises(ExplainerError, match="weights have changed"):
        explainer.explain(X, Y)


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize("cls", [GradDot, TracIn])
@pytest.mark.filterwarnings("ignore:The model's weights are not")
def test_a_checkpoint_never_writes_to_the_users_weights(cls, own_loader, tmp_path):
    model, other = frozen_body(), frozen_body()
    other.body[0].weight.data *= 2
    torch.save(other.state_dict(), path := tmp_path / "other.pt")

    def load(model, path):
        for name, weight in torch.load(path).items():
            model.get_parameter(name).data.copy_(weight)
        return 1.0

    explainer = cls(model, DATA, [path], load if own_loader else None)
    assert_close(explainer.explain(X, Y), GradDot(other, DATA).explain(X, Y), 1e-5)
    assert model.body[0].weight.equal(Net().body[0].weight)
    twin = explainer.gradients.network.model
    assert twin.body[0].bias.data_ptr() == model.body[0].bias.data_ptr()


@pytest.mark.parametrize("failing_call", range(1, 6))
def test_a_lack_of_memory_at_any_step_of_the_set_up_is_raised(failing_call):
    calls = iter(range(1, 100))

    def failing(m, x):
        if next(calls) == failing_call + 3:  # after the first runs, which no other path follows
            raise torch.OutOfMemoryError("CUDA out of memory")
        return m.head(m.body(x) @ m.mixing)

    model = Net(failing)
    model.mixing = nn.Parameter(torch.eye(8))
    with pytest.raises(torch.OutOfMemoryError):
        GradDot(model, DATA)


@pytest.mark.parametrize("change", [lambda w: w / 2, torch.neg, lambda w: w.roll(1, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_notices_scaling_signs_and_order(change, dtype):
    for shape in [(512, 512), (3, 5)]:
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        assert checksums([weight]) == checksums([weight.clone()]) != checksums([change(weight)])


def test_an_embedding_that_rewrites_its_own_frozen_weight_leaves_the_users_alone():
    with seeded(0):
        model = nn.Sequential(nn.Embedding(12, 6, max_norm=0.5).requires_grad_(False), Net())
    before, rows = model[0].weight.clone(), (torch.arange(12), Y)
    explainer = GradDot(model, rows)
    assert_close(explainer.explain(*rows), explainer.explain(*rows), 1e-5)
    assert model[0].weight.equal(before)
