"""The keys of quanda 0.5's classification YAML. `quanda.translate` gives them their meaning."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from tdahub.config.strict import Strict

_IGNORED = object()
# A key that says how to log, where to run or where files are kept, and changes no result.
Ignored = Annotated[bool | Any, _IGNORED]
_Share = Annotated[float, Field(ge=0, le=1)]


class Module(Strict):
    name: str
    args: dict[str, Any] | None = None


class TrainerSection(Strict):
    optimizer: str
    lr: float
    max_epochs: int
    criterion: Literal["cross_entropy"] = "cross_entropy"
    criterion_kwargs: Strict | None = None
    optimizer_kwargs: dict[str, Any] | None = None
    scheduler: str | None = None
    scheduler_kwargs: dict[str, Any] | None = None
    gradient_clip_val: float | None = None
    seed: int | None = None
    num_workers: Ignored = None
    enable_progress_bar: Ignored = None


class Model(Strict):
    module: Module
    trainer: TrainerSection
    pretrained_model_name: None = None


class Metadata(Strict):
    p: _Share = 1.0
    cls_idx: NonNegativeInt | None = None
    n_classes: int | None = None
    seed: int | None = None
    metadata_filename: Ignored = None


class RandomGroups(Strict):
    n_groups: int
    n_classes: int | None = None
    seed: int | None = None
    ctg_filename: Ignored = None


class Wrapper(Strict):
    type: Literal["LabelGroupingDataset", "LabelFlippingDataset", "SampleTransformationDataset"]
    metadata: Metadata = Metadata()
    class_to_group: RandomGroups | dict[int, int] | None = None
    sample_fn: str | None = None
    dataset_transform: str | None = None


class Data(Strict):
    dataset_str: str
    dataset_config: str | None = None
    dataset_split: str = "train"
    transforms: str | None = None
    split_ref: str | None = None
    split_name: str = "train"
    wrapper: Wrapper | None = None
    filter_indices: Ignored = None


class ForeignData(Data):
    single_class_dataset: bool = True
    label: NonNegativeInt | None = None
    split_name: Literal["train"] = "train"
    wrapper: None = None


class Split(Strict):
    ratios: dict[str, _Share]
    filename: Ignored = None
    # quanda shuffles under 42, whatever this says, and so does the translation.
    seed: int = 42


class Config(Strict):
    id: str
    bench: str | None = None
    model: Model
    train_dataset: Data
    eval_dataset: Data
    val_dataset: Data | None = None
    adv_dataset: ForeignData | None = None
    splits: dict[str, Split] | None = None
    seed: int | None = None
    batch_size: int = 64
    num_checkpoints: int = 1
    bench_save_dir: Any = None
    explanations_group: str | None = None

    adversarial_label: int | None = None
    detection_s: int = 1
    top_k: int = 5
    m: int = 100
    alpha: float = 0.5
    correlation_fn: str = "spearman"
    use_predictions: bool | None = None
    filter_by_prediction: bool | None = None
    filter_by_shortcut_pred: bool | None = None
    filter_by_non_shortcut: bool | None = None
    skip_main_train: bool = False
    skip_subsets: bool = False

    logger: Ignored = None
    log_dir: Ignored = None
    device: Ignored = None
    offline: Ignored = None
    cache_dir: Ignored = None
    repo_id: Ignored = None
    meta_id: Ignored = None
    model_id: Ignored = None
    ckpt: Ignored = None
    subset_ckpt: Ignored = None
    subset_ids: Annotated[str | None, _IGNORED] = None
    cfg_output_dir: Ignored = None
    cfg_file_name: Ignored = None


def ignored_keys(section: Any) -> set[str]:
    """Return the names of the `Ignored` keys that are given in `section`, at any depth."""
    if isinstance(section, dict):
        return set().union(*map(ignored_keys, section.values()))
    if not isinstance(section, BaseModel):
        return set()
    fields, given = type(section).model_fields, section.model_fields_set
    here = {key for key in given if _IGNORED in fields[key].metadata}
    return here | ignored_keys({key: getattr(section, key) for key in given - here})
