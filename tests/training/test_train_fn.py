import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.training.reproduction import require_learning_from_rows
from tdahub.training.retraining import Retraining
from tdahub.training.train_fn import train_by

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def net():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))


def fit(model, dataset, weights=None, **loader):
    optimizer = torch.optim.SGD(weights or model.parameters(), 0.1)
    for inputs, labels in DataLoader(dataset, 8, **loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def trained(train_fn, model=None):
    model = model or net()
    train_by(lambda m, rows, _: train_fn(m, rows), model, Examples(X, Y), 0, torch.device("cpu"))
    return model


def adapted(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))


def tried(train_fn, rows=24):
    data = Examples(X.repeat(5, 1)[:rows] + torch.arange(rows)[:, None] / 100, Y.repeat(5)[:rows])
    cpu = torch.device("cpu")
    retraining = Retraining(net, {}, None, data, data, cpu, lambda m, rows, _: train_fn(m, rows))
    require_learning_from_rows(retraining, 0)


def keeping_its_first_rows():
    kept = []
    return lambda model, rows: (kept.append(list(rows)), fit(model, kept[0]))[1]


OTHER = net()


@pytest.mark.parametrize(
    "train_fn",
    [
        lambda model, rows: fit(model, TensorDataset(X, Y)),
        lambda model, rows: (list(rows), fit(model, TensorDataset(X, Y))),
        lambda model, rows: fit(model, TensorDataset(X[: len(rows)], Y[: len(rows)])),
        lambda model, rows: [fit(model, [(x, 1 - y) for x, y in rows]) for _ in range(50)],
        lambda model, rows: fit(model, [(x, y) for (x, _), y in zip(rows, Y, strict=False)]),
        keeping_its_first_rows(),
        lambda model, rows: model.load_state_dict(OTHER.state_dict()),
        lambda model, rows: net(),
    ],
    ids=["global", "looks", "as many", "flipped", "own labels", "cached", "loading", "returning"],
)
def test_a_function_that_does_not_learn_its_dataset_is_refused(train_fn):
    with pytest.raises(ConfigError, match=r"does not learn from its `dataset`.*checkpoints="):
        tried(train_fn)


@pytest.mark.parametrize("copies", [False, True])
def test_a_global_model_that_would_go_on_learning_is_refused(copies):
    shared = net()

    def train_fn(model, rows):
        fit(shared, rows)
        return model.load_state_dict(shared.state_dict()) if copies else shared

    with pytest.raises(ConfigError, match="two different models for the same rows and seed"):
        tried(train_fn)


def test_a_function_that_drops_a_last_batch_or_smooths_its_labels_passes():
    def train_fn(model, rows):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in DataLoader(rows, 64, drop_last=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels, label_smoothing=0.5).backward()
            optimizer.step()
        sizes.append(len(rows))

    sizes = []
    tried(train_fn, rows=100)
    assert sizes == [32] + [100] * 4


def test_the_trial_is_small_unless_the_function_needs_all_its_rows():
    sizes = []
    tried(lambda model, rows: (sizes.append(len(rows)), fit(model, rows)), rows=100)
    assert sizes == [32] * 4

    def splitting(model, rows):
        sizes.append(len(rows))
        fit(model, torch.utils.data.random_split(rows, [90, 10])[0])

    tried(splitting, rows=100)
    assert sizes[4:] == [32] + [100] * 4


@pytest.mark.parametrize("caller", [nullcontext(), torch.autocast("cpu", torch.bfloat16)])
def test_a_function_under_autocast_trains_the_model_that_it_does_alone(caller):
    def train_fn(model, rows):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for inputs, labels in DataLoader(rows, 8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()

    train_fn(expected := copy.deepcopy(model := net()), TensorDataset(X, Y))
    with caller:
        trained(train_fn, model)
        assert torch.is_autocast_enabled("cpu") == isinstance(caller, torch.autocast)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "train_fn",
    [
        lambda model, rows: fit(model, rows, num_workers=1),
        lambda model, rows: fit(model, copy.deepcopy(rows)),
        lambda model, rows: fit(model, TensorDataset(*rows.take(torch.arange(24)))),
        lambda model, rows: fit(copy.deepcopy(model), rows),
        lambda model, rows: fit(nn.DataParallel(model), rows),
    ],
    ids=["workers", "copied rows", "taken at once", "a copied model", "a wrapped model"],
)
def test_every_way_to_train_on_the_dataset_gives_what_a_plain_loop_does(train_fn):
    model = net()
    expected = fit(copy.deepcopy(model), TensorDataset(X, Y))
    torch.testing.assert_close(trained(train_fn, model).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("start", "train_fn"),
    [
        (net, lambda model, rows: fit(adapted(model), rows).merge_and_unload()),
        (net, lambda model, rows: fit(adapted(copy.deepcopy(model)), rows).merge_and_unload()),
        (net, lambda model, rows: fit(adapted(model), rows)),
        (lambda: adapted(net()), lambda model, rows: fit(model, rows).merge_and_unload()),
        (lambda: adapted(net()), lambda model, rows: fit(model, rows).merge_adapter()),
    ],
)
def test_an_adapter_that_is_added_or_merged_in_training_is_refused(start, train_fn):
    with pytest.raises(ConfigError, match=r"add any adapter in model=.*merge_and_unload"):
        trained(train_fn, start())


def test_trainable_weights_that_were_not_trained_are_frozen():
    model = trained(lambda model, rows: fit(model, rows, model[2].parameters()))
    assert [weight.requires_grad for weight in model.parameters()] == [0, 0, 1, 1]


def test_a_function_may_load_and_freeze_a_backbone_of_a_copy():
    def train_fn(model, rows):
        model = net()
        model[0].requires_grad_(False)
        return fit(model, rows)

    assert [weight.requires_grad for weight in trained(train_fn).parameters()] == [0, 0, 1, 1]


def test_a_model_that_is_frozen_whole_at_the_end_keeps_its_gradients():
    model = trained(lambda model, rows: fit(model, rows).requires_grad_(False))
    assert all(weight.requires_grad for weight in model.parameters())


def test_mixed_precision_ends_with_the_training():
    def train_fn(model, rows):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        fit(model.bfloat16(), rows)

    assert trained(train_fn)(X).dtype == torch.float32
