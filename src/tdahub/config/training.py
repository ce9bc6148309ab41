"""The ``training`` section of a card."""

from collections.abc import Generator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_serializer, model_validator

from tdahub.config.strict import Strict, in_lower_case
from tdahub.errors import suggest

_Share = Annotated[float, Field(ge=0, le=1)]
_Decay = Annotated[float, Field(ge=0, lt=1)]
_Positive = Annotated[float, Field(gt=0)]
_NotNegative = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(ge=1)]
# Fingerprints and cache keys hash a recipe's items, and these are among them only where used.
_UNSAID_DEFAULTS = {"precision": "float32", "warmup": 0.0, "micro_batch_size": None}


class _SGD(Strict):
    momentum: _Decay = 0.0
    dampening: _Decay = 0.0
    weight_decay: _NotNegative = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return self


class _Adam(Strict):
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    eps: _Positive = 1e-8
    weight_decay: _NotNegative = 0.0
    amsgrad: bool = False
    eps_root: _NotNegative = 0.0


class _AdamW(_Adam):
    weight_decay: _NotNegative = 0.01


class _RMSprop(Strict):
    alpha: _Decay = 0.99
    eps: _Positive = 1e-8
    momentum: _Decay = 0.0
    weight_decay: _NotNegative = 0.0
    centered: bool = False


class _Schedule(Strict):
    """Lengths count in units of `interval`; those left at None span the whole training."""

    interval: Literal["epoch", "step"] = "epoch"


class _Constant(_Schedule):
    factor: float = Field(1.0, gt=0, le=1)
    total_iters: _Count | None = None


class _Step(_Schedule):
    step_size: _Count
    gamma: _Share = 0.1


class _Cosine(_Schedule):
    T_max: _Count | None = None
    eta_min: _NotNegative = 0.0


class _Linear(_Schedule):
    start_factor: float = Field(1.0, gt=0, le=1)
    end_factor: _Share = 0.0
    total_iters: _Count | None = None


class _OneCycle(_Schedule):
    interval: Literal["epoch", "step"] = "step"
    max_lr: _Positive | None = None
    pct_start: float = Field(0.3, gt=0, lt=1)
    anneal_strategy: Literal["cos", "linear"] = "cos"
    div_factor: _Positive = 25.0
    final_div_factor: _Positive = 1e4
    cycle_momentum: bool = True
    base_momentum: _Decay = 0.85
    max_momentum: _Decay = 0.95
    three_phase: bool = False


class _Plateau(Strict):
    factor: float = Field(0.1, gt=0, lt=1)
    patience: int = Field(10, ge=0)
    threshold: _NotNegative = 1e-4
    cooldown: int = Field(0, ge=0)
    min_lr: _NotNegative = 0.0


CHOICES: dict[str, dict[str, type[Strict]]] = {
    "optimizer": {"sgd": _SGD, "adam": _Adam, "adamw": _AdamW, "rmsprop": _RMSprop},
    "scheduler": {
        "constant": _Constant,
        "step": _Step,
        "cosine": _Cosine,
        "linear": _Linear,
        "one_cycle": _OneCycle,
        "reduce_on_plateau": _Plateau,
    },
}


class Augmentation(Strict):
    """Random changes to training images: a shift by up to `shift` pixels, and a mirror image."""

    shift: int = Field(0, ge=0)
    flip: bool = False


def _said(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in values.items() if (key, x) not in _UNSAID_DEFAULTS.items()}


class Training(Strict):
    """How a model is trained: on the objective's mean loss over shuffled batches."""

    optimizer: str = "adam"
    lr: float = Field(1e-3, gt=0)
    scheduler: str = "constant"
    epochs: int = Field(ge=1, le=1_000_000)
    batch_size: int = Field(64, ge=1, le=2**31)
    num_checkpoints: int = Field(1, ge=1)
    optimizer_kwargs: dict[str, Any] = Field({}, validate_default=True)
    scheduler_kwargs: dict[str, Any] = Field({}, validate_default=True)
    max_grad_norm: _Positive | None = None
    augmentation: Augmentation | None = None
    precision: Literal["float32", "bfloat16"] = Field(
        "float32", description="of the products; weights, sums and the optimizer stay in float32"
    )
    warmup: _Decay = Field(0.0, description="the share of the steps over which the rate rises")
    micro_batch_size: _Count | None = Field(
        None, le=2**31, description="the rows of a batch that run at once"
    )

    _in_lower_case = field_validator("precision", mode="before")(in_lower_case)

    @field_validator("warmup", mode="before")
    @classmethod
    def _is_no_count(cls, given: Any) -> Any:
        if isinstance(given, int | float) and given >= 1:
            raise ValueError(f"give a share of the steps, such as 0.1, and not {given}")
        return given

    @field_validator("optimizer", "scheduler")
    @classmethod
    def _check_name(cls, name: str, info: ValidationInfo) -> str:
        known = CHOICES[str(info.field_name)]
        if name.lower() not in known:
            raise ValueError(f"unknown {info.field_name} {name!r}. {suggest(name, known)}")
        return name.lower()

    @field_validator("optimizer_kwargs", "scheduler_kwargs", mode="before")
    @classmethod
    def _check_kwargs(cls, given: Any, info: ValidationInfo) -> Any:
        """Keep the values that differ from the defaults, so that equal recipes hash equally."""
        kind = str(info.field_name).removesuffix("_kwargs")
        given = {} if given is None else given
        if kind not in info.data or not isinstance(given, Mapping):
            return given
        checked = CHOICES[kind][info.data[kind]].model_validate(given)
        return checked.model_dump(mode="json", exclude_defaults=True)

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.num_checkpoints > self.epochs:
            raise ValueError(
                f"num_checkpoints ({self.num_checkpoints}) cannot pass epochs ({self.epochs}), "
                "as a checkpoint is taken at the end of an epoch"
            )
        if self.warmup and self.scheduler == "one_cycle":
            raise ValueError("one_cycle warms up over scheduler_kwargs.pct_start. Remove warmup")
        return self

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any) -> Any:
        return _said(dump(self))

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        yield from _said(vars(self)).items()

    @property
    def bfloat16(self) -> bool:
        return self.precision == "bfloat16"

    def options(self, kind: Literal["optimizer", "scheduler"]) -> dict[str, Any]:
        """Return the keyword arguments of the optimizer or the scheduler, defaults included."""
        given = getattr(self, f"{kind}_kwargs")
        return CHOICES[kind][getattr(self, kind)].model_validate(given).model_dump()

    def checkpoint_epochs(self) -> list[int]:
        """Return the evenly spaced epochs, counted from 1, that end with a checkpoint."""
        count = self.num_checkpoints
        return [self.epochs * index // count for index in range(1, count + 1)]
