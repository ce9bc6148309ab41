"""quanda 0.5's classification YAML, translated into a card."""

import re
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from tdahub._progress import notice
from tdahub.config.quanda_format import (
    Config,
    Data,
    RandomGroups,
    TrainerSection,
    Wrapper,
    ignored_keys,
)
from tdahub.errors import ConfigError, suggest

_T = TypeVar("_T")

_TASKS = {
    "ClassDetection": "class_detection",
    "SubclassDetection": "subclass_detection",
    "MislabelingDetection": "mislabeling_detection",
    "ShortcutDetection": "shortcut_detection",
    "MixedDatasets": "mixed_datasets",
    "LDS": "linear_datamodeling",
    "TopKCardinality": "top_k_cardinality",
    "ModelRandomization": "model_randomization",
}
_WRAPPERS = {
    "SubclassDetection": "LabelGroupingDataset",
    "MislabelingDetection": "LabelFlippingDataset",
    "ShortcutDetection": "SampleTransformationDataset",
}
_MODELS = {"MnistTorch": "lenet", "ResNet9": "quanda_resnet9"}
_MNIST = [{"resize": [28, 28]}, {"normalize": {"mean": 0.5, "std": 0.5}}]
_CIFAR = [{"normalize": {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2023, 0.1994, 0.201]}}]
_TRANSFORMS: dict[str, list[Any]] = {
    "none": [],
    "mnist_transforms": _MNIST,
    "adversarial_transforms": [{"channels": 1}, *_MNIST],
    "cifar10_transforms": _CIFAR,
    "cifar10_adversarial_transforms": [{"resize": [32, 32]}, *_CIFAR],
}
_PATCHES: dict[str, dict[str, Any]] = {
    "add_white_square_mnist": {"size": 12, "position": [0, 0]},
    "add_yellow_square": {"size": 15, "position": [10, 10], "color": [1.0, 1.0, 0.0]},
}
# quanda's schedulers are torch's, whose defaults are not a card's.
_SCHEDULER_DEFAULTS: dict[str, dict[str, Any]] = {
    "constant": {"factor": 1 / 3, "total_iters": 5},
    "linear": {"start_factor": 1 / 3, "end_factor": 1.0},
}
# The values of quanda's switches that describe each task's queries and targets here. Where the
# queries are those predicted as their target, use_predictions makes no difference.
_SWITCHES: dict[str, dict[str, bool]] = {
    "SubclassDetection": {"filter_by_prediction": True},
    "MixedDatasets": {"filter_by_prediction": True},
    "ShortcutDetection": {
        "filter_by_shortcut_pred": True,
        "filter_by_non_shortcut": True,
        "use_predictions": True,
    },
}
_ANY_QUERY = {"filter_by_prediction": False, "use_predictions": False}


def is_quanda(raw: Mapping[str, Any]) -> bool:
    """Say whether `raw` is meant as quanda's format rather than as a card."""
    model = raw.get("model")
    nested = isinstance(model, Mapping) and ("module" in model or "trainer" in model)
    return nested or ("bench" in raw and "task" not in raw)


def translate(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the card for a quanda config, or refuse by name what a card cannot honour."""
    config = Config.parse(dict(raw), "The quanda config")
    bench = config.bench or _implied_bench(config)
    task = _look_up("bench", bench, _TASKS)
    for key, value in _SWITCHES.get(bench, _ANY_QUERY).items():
        if getattr(config, key) not in (None, value):
            _refuse(key, f"{task} always runs as with {str(value).lower()}. Remove the key")
    for key in ("skip_main_train", "skip_subsets"):
        if getattr(config, key):
            _refuse(key, "a build is always whole, and resumes by itself. Remove the key")
    card = {
        "id": config.id,
        "task": task,
        "task_args": _task_args(config, bench),
        "seed": _seed(config),
        "model": _model(config),
        "training": _training(config),
        "bench_save_dir": config.bench_save_dir,
        "explanations_group": config.explanations_group,
        **{key: _dataset(config, key, data) for key, data in _datasets(config).items()},
    }
    remarks = []
    if config.use_predictions is None and bench in ("ClassDetection", "TopKCardinality"):
        remarks.append("Targets are labels, where quanda's use_predictions defaults to true.")
    if ignored := ignored_keys(config):
        remarks.append(
            "Ignored, as they concern logging, workers, devices or where files are kept: "
            f"{', '.join(sorted(ignored))}."
        )
    if remarks:
        notice(f"Reading {config.id} as a quanda config. {' '.join(remarks)}")
    return card


def _refuse(key: str, reason: str) -> NoReturn:
    raise ConfigError(f"The quanda config's {key} cannot be honoured: {reason.rstrip('.')}.")


def _look_up(key: str, name: str | None, known: Mapping[str, _T]) -> _T:
    if name is None or name not in known:
        _refuse(key, f"{name!r} has no translation. Choose from: {', '.join(known)}")
    return known[name]


def _datasets(config: Config) -> dict[str, Data]:
    keys = ("train_dataset", "eval_dataset", "val_dataset")
    return {key: data for key in keys if (data := getattr(config, key))}


def _implied_bench(config: Config) -> str:
    wrapper = config.train_dataset.wrapper
    for bench, kind in _WRAPPERS.items():
        if wrapper and wrapper.type == kind:
            return bench
    if not config.adv_dataset:
        raise ConfigError(f"The quanda config needs the key bench, one of: {', '.join(_TASKS)}.")
    return "MixedDatasets"


def _seed(config: Config) -> int:
    """Return the card's one seed: the config's if all agree, else one that each of them changes."""
    seeds = [config.seed, config.model.trainer.seed]
    if wrapper := config.train_dataset.wrapper:
        seeds += [wrapper.metadata.seed, getattr(wrapper.class_to_group, "seed", None)]
    given = {seed for seed in seeds if seed is not None} or {42}
    return given.pop() if len(given) == 1 else zlib.crc32(str(seeds).encode())


def _model(config: Config) -> dict[str, Any]:
    module = config.model.module
    if module.name in ("ResNet50", "BertClassifier", "HFGPT2"):
        _look_up("model.module.name", module.name, _MODELS)
    # Any other name is the user's own, from register_model.
    return {"name": _MODELS.get(module.name, module.name), "args": module.args or {}}


def _training(config: Config) -> dict[str, Any]:
    trainer = config.model.trainer
    return {
        "optimizer": trainer.optimizer,
        "optimizer_kwargs": trainer.optimizer_kwargs,
        "lr": trainer.lr,
        "scheduler": trainer.scheduler or "constant",
        "scheduler_kwargs": _scheduler_kwargs(trainer),
        "epochs": trainer.max_epochs,
        "batch_size": config.batch_size,
        "num_checkpoints": min(config.num_checkpoints, trainer.max_epochs),
        "max_grad_norm": trainer.gradient_clip_val or None,
    }


def _scheduler_kwargs(trainer: TrainerSection) -> dict[str, Any]:
    if not trainer.scheduler:
        return {}
    kwargs = {**_SCHEDULER_DEFAULTS.get(trainer.scheduler, {}), **(trainer.scheduler_kwargs or {})}
    if kwargs.pop("last_epoch", -1) != -1:
        _refuse("scheduler_kwargs.last_epoch", "training always starts afresh. Remove the key")
    if trainer.scheduler == "one_cycle" and kwargs.get("interval") != "step":
        _refuse(
            "scheduler one_cycle",
            "quanda sizes the cycle in steps and advances it by epochs. "
            "Set scheduler_kwargs.interval to step",
        )
    return kwargs


def _dataset(config: Config, key: str, data: Data, part: str | None = None) -> dict[str, Any]:
    rows = re.fullmatch(r"(\w+)(?:\[(\d{0,12}):(\d{0,12})\])?", data.dataset_split)
    if not rows:
        _refuse(
            f"{key}.dataset_split",
            f"{data.dataset_split!r} is neither a split nor a run of rows, such as train[:5000]",
        )
    offset = int(rows[2] or 0)
    names = {
        f"{key}.transforms": data.transforms,
        f"{key}.wrapper.dataset_transform": data.wrapper and data.wrapper.dataset_transform,
    }
    steps = [_look_up(where, str(name or "none"), _TRANSFORMS) for where, name in names.items()]
    if all(steps):
        _refuse(" with ".join(names), "the images would be normalised twice. Keep one")
    return {
        "source": "ylecun/mnist" if data.dataset_str == "mnist" else data.dataset_str,
        "config": data.dataset_config,
        "split": rows[1],
        "offset": offset,
        "limit": int(rows[3]) - offset if rows[3] else None,
        "part": _part(config, key, data.split_ref, part or data.split_name),
        "transforms": steps[0] or steps[1],
    }


def _part(config: Config, key: str, ref: str | None, name: str) -> dict[str, Any] | None:
    if ref is None:
        return None
    splits = config.splits or {}
    if ref not in splits:
        _refuse(f"{key}.split_ref", f"splits has no {ref!r}. {suggest(ref, splits)}")
    ratios = splits[ref].ratios
    if round(sum(ratios.values()), 12) > 1:
        _refuse(f"splits.{ref}.ratios", "they add up to more than 1")
    if not ratios.get(name):
        _refuse(key, f"splits.{ref}.ratios gives no rows to {name!r}")
    start = sum(list(ratios.values())[: list(ratios).index(name)])
    return {"start": round(start, 12), "stop": round(start + ratios[name], 12), "seed": 42}


def _task_args(config: Config, bench: str) -> dict[str, Any]:
    wrappers = {key: data.wrapper for key, data in _datasets(config).items() if data.wrapper}
    for key, wrapper in wrappers.items():
        flips_test = wrapper.type == "LabelFlippingDataset" and key != "train_dataset"
        if wrapper.type != _WRAPPERS.get(bench) or flips_test:
            _refuse(f"{key}.wrapper", f"{bench} takes no {wrapper.type} there")
    if bench in _WRAPPERS and "train_dataset" not in wrappers:
        _refuse("bench", f"{bench} needs a train_dataset.wrapper of type {_WRAPPERS[bench]}")
    if bool(config.adv_dataset) != (bench == "MixedDatasets"):
        _refuse("adv_dataset", "MixedDatasets needs it, and no other benchmark takes it")
    top = {} if config.detection_s == 1 else {"k": config.detection_s}
    match bench:
        case "ClassDetection":
            return top
        case "SubclassDetection":
            return _groups(wrappers) | top
        case "MislabelingDetection":
            return _flips(config, wrappers["train_dataset"])
        case "ShortcutDetection":
            return _shortcut(wrappers)
        case "MixedDatasets":
            return _foreign(config)
        case "LDS":
            return {
                "subsets": config.m,
                "alpha": config.alpha,
                "correlation": config.correlation_fn,
            }
        case "TopKCardinality" if config.top_k != 5:
            _refuse("top_k", "top_k_cardinality counts each query's top 5")
        case "ModelRandomization" if config.correlation_fn != "spearman":
            _refuse("correlation_fn", "model_randomization uses spearman")
    return {}


def _groups(wrappers: Mapping[str, Wrapper]) -> dict[str, Any]:
    listed, counts = [], set()
    for key, wrapper in wrappers.items():
        groups = wrapper.class_to_group
        if not groups:
            _refuse(f"{key}.wrapper", "it needs class_to_group")
        if isinstance(groups, RandomGroups):
            counts.add(groups.n_groups)
        else:
            counts.add(len(set(groups.values())))
            listed.append(groups)
    if len(counts) > 1 or any(groups != listed[0] for groups in listed):
        _refuse("class_to_group", "it differs between the data sets. Give them the same")
    # quanda's own files list the groups for one data set, and draw them for the others.
    return {"n_groups": counts.pop(), "class_to_group": listed[0] if listed else "random"}


def _flips(config: Config, wrapper: Wrapper) -> dict[str, Any]:
    where, args = "train_dataset.wrapper.metadata", config.model.module.args or {}
    if wrapper.metadata.cls_idx is not None:
        _refuse(f"{where}.cls_idx", "labels are flipped in every class. Remove the key")
    outputs = args.get("num_outputs", args.get("num_classes", 10))
    if wrapper.metadata.n_classes not in (None, outputs):
        _refuse(f"{where}.n_classes", "a label is flipped to any other class. Remove the key")
    return {"fraction": wrapper.metadata.p}


def _shortcut(wrappers: Mapping[str, Wrapper]) -> dict[str, Any]:
    train = wrappers["train_dataset"]
    patch = _look_up("train_dataset.wrapper.sample_fn", train.sample_fn, _PATCHES)
    if train.metadata.cls_idx is None:
        _refuse("train_dataset.wrapper.metadata", "it needs cls_idx, the class to patch")
    if test := wrappers.get("eval_dataset"):
        if test.sample_fn != train.sample_fn:
            _refuse("eval_dataset.wrapper.sample_fn", "queries get the training data's patch")
        if test.metadata.p != 1 or test.metadata.cls_idx is not None:
            _refuse(
                "eval_dataset.wrapper.metadata",
                "every query of another class is patched. Set p to 1 and remove cls_idx",
            )
    return {"label": train.metadata.cls_idx, "fraction": train.metadata.p, **patch}


def _foreign(config: Config) -> dict[str, Any]:
    data = config.adv_dataset
    if data is None or data.split_ref is None:
        _refuse("adv_dataset", "it needs a split_ref with train and test ratios")
    if not data.single_class_dataset:
        _refuse(
            "adv_dataset.single_class_dataset", "foreign rows all get one label. Set it to true"
        )
    labels = {data.label, config.adversarial_label} - {None}
    if len(labels) != 1:
        _refuse("adversarial_label", "it must be given, and equal adv_dataset.label")
    return {
        "label": labels.pop(),
        "fraction": "all",
        "dataset": _dataset(config, "adv_dataset", data, "train"),
        "eval_dataset": _dataset(config, "adv_dataset", data, "test"),
    }
