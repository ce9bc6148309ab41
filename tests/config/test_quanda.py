import copy

import pytest
import torch
import yaml

from tdahub import Benchmark
from tdahub.config.card import load_card
from tdahub.errors import ConfigError
from tdahub.explainers import SameLabel
from tdahub.models.architectures import QuandaResNet9

BASE = """
id: moved
bench: ClassDetection
model:
  module: {name: MnistTorch, args: {num_outputs: 10}}
  trainer: {optimizer: adam, lr: 3e-3, max_epochs: 3, criterion: cross_entropy, num_workers: 4}
train_dataset:
  {dataset_str: "builtin:digits", transforms: mnist_transforms, split_ref: main, split_name: train}
val_dataset:
  {dataset_str: "builtin:digits", transforms: mnist_transforms, split_ref: main, split_name: val}
eval_dataset: {dataset_str: "builtin:digits", dataset_split: test, transforms: mnist_transforms}
splits:
  main: {filename: main.yaml, ratios: {train: 0.5, val: 0.25, test: 0.25}}
batch_size: 16
num_checkpoints: 2
seed: 5
device: cuda:3
offline: true
skip_subsets: false
repo_id: someone
logger: {_target_: some.Logger}
"""
FLIP = {"type": "LabelFlippingDataset", "metadata": {"p": 0.2}}
GROUP = {"type": "LabelGroupingDataset", "class_to_group": {"n_classes": 10, "n_groups": 2}}
PATCH = {
    "type": "SampleTransformationDataset",
    "metadata": {"p": 0.9, "cls_idx": 3},
    "sample_fn": "add_white_square_mnist",
}
MISLABELING = {"bench": "MislabelingDetection", "train_dataset.wrapper": FLIP}
SHORTCUT = {"bench": "ShortcutDetection", "train_dataset.wrapper": PATCH}
SUBCLASS = {
    "bench": "SubclassDetection",
    "train_dataset.wrapper": GROUP,
    "model.module.args.num_outputs": 2,
}
MIXED = {
    "bench": "MixedDatasets",
    "adversarial_label": 4,
    "adv_dataset": {
        "dataset_str": "some/clothes",
        "single_class_dataset": True,
        "label": 4,
        "transforms": "adversarial_transforms",
        "split_ref": "main",
    },
}


def config(changes=()):
    raw = yaml.safe_load(BASE)
    for path, value in copy.deepcopy(dict(changes)).items():
        *parents, key = path.split(".")
        section = raw
        for parent in parents:
            section = section[parent]
        section[key] = value
    return raw


def test_a_quanda_file_trains_loads_and_evaluates(tmp_path):
    path = tmp_path / "quanda.yaml"
    path.write_text(BASE + f"bench_save_dir: {tmp_path}\ndetection_s: 5\n")
    bench = Benchmark.train(path)
    assert (bench.task, len(bench.train_dataset), len(bench.checkpoints)) == (
        "class_detection",
        600,
        2,
    )
    image = bench.train_dataset[0][0]
    assert (image.shape, image.min()) == ((1, 28, 28), -1)
    assert bench.config.task_args == {"k": 5}
    assert bench.evaluate(SameLabel)["score"] == 1
    assert Benchmark.from_config(path).fingerprint == bench.fingerprint


def test_the_white_square_is_planted_in_the_corner_of_the_named_class(tmp_path):
    moved = {"train_dataset.transforms": "none", "bench_save_dir": tmp_path}
    moved["train_dataset.wrapper.dataset_transform"] = "mnist_transforms"
    train = Benchmark.train(config(SHORTCUT | moved)).train_dataset
    images, labels = train.take(torch.tensor(train.transform_indices))
    assert len(labels) == pytest.approx(0.9 * int((train.labels == 3).sum()), abs=1)
    assert (labels == 3).all()
    assert (images[..., :12, :12] == 1).all()
    assert (images[..., 12, 0] < 1).all()


def test_flips_and_groups_are_planted(tmp_path):
    quick = {"model.trainer.max_epochs": 2, "splits.main.ratios.train": 0.25}
    flipped = Benchmark.train(config(MISLABELING | quick | {"bench_save_dir": tmp_path / "a"}))
    assert len(flipped.train_dataset.transform_indices) == 60
    grouped = Benchmark.train(config(SUBCLASS | quick | {"bench_save_dir": tmp_path / "b"}))
    assert grouped.train_dataset.labels.unique().tolist() == [0, 1]


def test_ignored_keys_are_named_in_one_notice(capsys):
    card = load_card(config())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(": device, filename, logger, num_workers, offline, repo_id.")
    assert "Targets are labels" in line
    assert card.repo_id is None
    assert load_card(card.to_dict()) == card
    assert not capsys.readouterr().err


def test_splits_become_parts_that_do_not_overlap():
    card = load_card(config({"eval_dataset.dataset_split": "test[20:120]"}))
    assert (card.val_dataset.part.start, card.val_dataset.part.stop) == (0.5, 0.75)
    assert not card.train_dataset.overlaps(card.val_dataset)
    assert (card.eval_dataset.offset, card.eval_dataset.limit) == (20, 100)


def test_the_foreign_train_and_test_parts_are_added_and_queried():
    args = load_card(config(MIXED)).task_args
    assert (args["label"], args["fraction"]) == (4, "all")
    assert args["dataset"]["part"] == {"start": 0, "stop": 0.5, "seed": 42}
    assert args["eval_dataset"]["part"] == {"start": 0.75, "stop": 1, "seed": 42}


@pytest.mark.parametrize(
    ("changes", "task", "args"),
    [
        (
            {"bench": "LDS", "m": 7, "alpha": 0.3, "correlation_fn": "kendall"},
            "linear_datamodeling",
            {"subsets": 7, "alpha": 0.3, "correlation": "kendall"},
        ),
        ({"bench": "TopKCardinality", "top_k": 5, "m": 4}, "top_k_cardinality", {}),
        ({"bench": "ModelRandomization"}, "model_randomization", {}),
        (MISLABELING | {"bench": None}, "mislabeling_detection", {"fraction": 0.2}),
        (
            SUBCLASS | {"eval_dataset.wrapper": GROUP | {"class_to_group": {0: 1, 1: 0, 2: 0}}},
            "subclass_detection",
            {"n_groups": 2, "class_to_group": {0: 1, 1: 0, 2: 0}},
        ),
    ],
)
def test_each_bench_gets_its_own_arguments(changes, task, args):
    card = load_card(config(changes))
    assert (card.task, card.task_args) == (task, args)


@pytest.mark.parametrize(
    ("name", "scheduler", "kwargs"),
    [
        ("constant", torch.optim.lr_scheduler.ConstantLR, {}),
        ("linear", torch.optim.lr_scheduler.LinearLR, {"total_iters": 4}),
        ("step", torch.optim.lr_scheduler.StepLR, {"step_size": 2}),
    ],
)
def test_a_scheduler_keeps_torchs_defaults(name, scheduler, kwargs):
    changes = {"model.trainer.scheduler": name}
    changes["model.trainer.scheduler_kwargs"] = {**kwargs, "last_epoch": -1}
    options = load_card(config(changes)).training.options("scheduler")
    expected = scheduler(torch.optim.SGD([torch.zeros(1)], 1.0), **kwargs)
    assert options.pop("interval") == "epoch"
    assert options == {key: getattr(expected, key) for key in options}


def test_every_seed_changes_the_benchmark():
    keys = ["seed", "model.trainer.seed", "train_dataset.wrapper.metadata.seed"]
    same = MISLABELING | dict.fromkeys(keys, 5)
    assert load_card(config(same)).seed == 5
    assert len({5, *(load_card(config(same | {key: 6})).seed for key in keys)}) == 4


def test_quandas_resnet9_is_its_own_architecture():
    card = load_card(config({"model.module": {"name": "ResNet9", "args": {"num_classes": 2}}}))
    model = QuandaResNet9(**card.model.args)
    assert card.model.name == "quanda_resnet9"
    assert model(torch.zeros(3, 3, 32, 32)).shape == (3, 2)
    assert model.get_submodule("model.9").weight.shape == (2, 128)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"bench": "MRR"}, "bench"),
        ({"bench": None}, "needs the key bench"),
        ({"num_checkpoint": 2}, "Did you mean 'num_checkpoints'"),
        ({"model": {"module": "lenet"}}, "model.module"),
        ({"model.module.name": "ResNet50"}, "ResNet50"),
        ({"model.pretrained_model_name": "bert"}, "pretrained_model_name"),
        ({"model.trainer.criterion": "mse"}, "criterion"),
        ({"model.trainer.criterion_kwargs": {"label_smoothing": 0.1}}, "label_smoothing"),
        ({"model.trainer.scheduler": "one_cycle"}, "interval"),
        (
            {
                "model.trainer.scheduler": "constant",
                "model.trainer.scheduler_kwargs": {"last_epoch": 3},
            },
            "last_epoch",
        ),
        ({"train_dataset.tokenizer": {}}, "tokenizer"),
        ({"train_dataset.transforms": "awa2_transforms"}, "awa2_transforms"),
        ({"train_dataset.dataset_split": "train[:1%]"}, "dataset_split"),
        ({"train_dataset.split_ref": "mian"}, "Did you mean 'main'"),
        ({"train_dataset.split_name": "dev"}, "no rows to 'dev'"),
        ({"splits.main.ratios.train": 0.9}, "more than 1"),
        ({"skip_subsets": True}, "skip_subsets"),
        (MIXED | {"adv_dataset.single_class_dataset": False}, "single_class_dataset"),
        ({"use_predictions": True}, "use_predictions"),
        ({"filter_by_prediction": True}, "filter_by_prediction"),
        ({"bench": "TopKCardinality", "top_k": 3}, "top_k"),
        ({"bench": "ModelRandomization", "correlation_fn": "kendall"}, "correlation_fn"),
        ({"bench": "LDS", "subset_ids": [[0, 1]]}, "subset_ids"),
        ({"bench": "ShortcutDetection"}, "needs a train_dataset.wrapper"),
        ({"bench": "MixedDatasets"}, "adv_dataset"),
        ({"train_dataset.wrapper": FLIP}, "takes no LabelFlippingDataset"),
        (MISLABELING | {"eval_dataset.wrapper": FLIP}, "eval_dataset.wrapper"),
        (MISLABELING | {"train_dataset.wrapper.metadata.cls_idx": 1}, "cls_idx"),
        (MISLABELING | {"train_dataset.wrapper.metadata.n_classes": 3}, "n_classes"),
        (MISLABELING | {"train_dataset.wrapper.metadata.transform_indices": [1]}, "transform_ind"),
        (SHORTCUT | {"filter_by_shortcut_pred": False}, "filter_by_shortcut_pred"),
        (SHORTCUT | {"train_dataset.wrapper.sample_fn": "add_pink_frame"}, "add_pink_frame"),
        (SHORTCUT | {"eval_dataset.wrapper": PATCH}, "eval_dataset.wrapper.metadata"),
        (SHORTCUT | {"train_dataset.wrapper.dataset_transform": "mnist_transforms"}, "twice"),
        (
            SUBCLASS | {"eval_dataset.wrapper": GROUP | {"class_to_group": {"n_groups": 3}}},
            "differs",
        ),
        (MIXED | {"adversarial_label": 0}, "adversarial_label"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, named):
    with pytest.raises(ConfigError, match=named):
        load_card(config(changes))
