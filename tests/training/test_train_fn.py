import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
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


@pytest.mark.parametrize(
    "train_fn",
    [
        lambda model, rows: fit(model, TensorDataset(X, Y)),
        lambda model, rows: (len(rows), rows[0], rows.labels, fit(model, TensorDataset(X, Y))),
        lambda model, rows: model.load_state_dict(net().state_dict()),
        lambda model, rows: (model.load_state_dict(net().state_dict()), list(rows)),
        lambda model, rows: net(),
    ],
    ids=["a global loader", "a look at it", "loading", "loading, then scoring", "returning"],
)
def test_a_function_that_does_not_train_on_its_dataset_is_refused(train_fn):
    with pytest.raises(ConfigError, match=r"without training on its `dataset`.*checkpoints="):
        trained(train_fn)


def test_one_that_reads_few_of_the_rows_is_pointed_out():
    with pytest.warns(UserWarning, match="under half of the rows"):
        trained(lambda model, rows: fit(model, [rows[row] for row in range(8)]))


def test_so_is_one_that_only_scores_its_dataset_after_each_epoch():
    def train_fn(model, rows):
        for _ in range(2):
            fit(model, TensorDataset(X, Y))
            with torch.no_grad():
                list(rows)

    with pytest.warns(UserWarning, match="with gradients on"):
        trained(train_fn)


def test_a_global_model_that_would_go_on_learning_is_refused():
    shared = net()
    trained(lambda model, rows: fit(shared, rows))
    with pytest.raises(ConfigError, match="an earlier call had trained"):
        trained(lambda model, rows: fit(shared, rows))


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


def test_trainable_weights_that_were_not_trained_are_pointed_out():
    with pytest.warns(UserWarning, match="changed 34 of the model's 114 trainable"):
        trained(lambda model, rows: fit(model, rows, model[2].parameters()))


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
