"""How a benchmark's models are made: by a registered name, by the user, or from a transformer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tdahub._randomness import seeded
from tdahub.benchmarks.core.rows import TaskData
from tdahub.config.card import LOCAL_PREFIX, TRANSFORMERS, Card, Kind, ModelSpec
from tdahub.data.examples import Examples
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.data.tokenizing import refuse_special_tokens, tokenize
from tdahub.errors import ConfigError, IntegrityError, TdahubError
from tdahub.models.layers import initialise_anew
from tdahub.models.pretrained import Pretrained, PretrainedSource
from tdahub.models.readers import TOKENIZER
from tdahub.models.registry import make_model, model_factory, require_size
from tdahub.models.transformer import Transformer
from tdahub.models.transformer_args import TransformerArgs
from tdahub.objectives.base import FullObjective
from tdahub.store.bundle import EVIDENCE, MODEL, Bundle, build_locally
from tdahub.store.tensors import frozen_file, frozen_hash, frozen_weights, hash_tensors, save_frozen
from tdahub.training.predict import check_fit

ModelFactory = Callable[[], nn.Module]


@dataclass(frozen=True, eq=False)
class Architecture:
    """The model that `spec` names or, in its place, the user's `own`. `offline` fetches nothing."""

    spec: ModelSpec
    own: ModelFactory | None = None
    offline: bool = False

    @property
    def transformer(self) -> Transformer | None:
        return None

    @property
    def tokenizer(self) -> Any:
        return self.transformer and self.transformer.tokenizer

    @property
    def has_chat_template(self) -> bool:
        return self.spec.head == "causal_lm" and bool(self.tokenizer.chat_template)

    @property
    def factory(self) -> tuple[Callable[..., nn.Module], Mapping[str, Any]]:
        """What makes a model to train, and its arguments."""
        return (self.own, {}) if self.own else (model_factory(self.spec.name), self.spec.args)

    @property
    def is_users(self) -> bool:
        """Whether the model's code is outside tdahub, and so may differ where a bundle loads."""
        module = getattr(self.factory[0], "__module__", "")
        return self.own is not None or not module.startswith("tdahub.models.")

    @property
    def origin(self) -> dict[str, str]:
        """What the card names only loosely, exactly."""
        return {}

    @cached_property
    def frozen_once(self) -> bool:
        """Whether checkpoints leave out the frozen weights, which the bundle then stores once."""
        if self.own:
            return hasattr(self.fresh(0), "peft_config")
        return bool(self.transformer and self.transformer.args.stores_frozen_once)

    def examples(self, table: Table, kind: Kind, where: str) -> Examples:
        """Return `table` as the model reads it."""
        if self.transformer:
            return self.transformer.examples(table, where)
        if table.texts is None:
            return table.examples()
        return tokenize(table, self.tokenizer, generation=kind == "generation", where=where)

    def fitted(
        self, card: Card, data: TaskData, objective: FullObjective
    ) -> tuple["Architecture", FullObjective]:
        """Return the architecture for `data` and its objective, once the three are seen to fit.

        Where the card names no objective, the model's outputs decide it.
        """
        if self.transformer and self.transformer.args.special_tokens is None:
            refuse_special_tokens([data.train, data.pool], self.tokenizer)
        model = self.fresh(card.seed)
        named = objective if card.objective or objective.summarises else None
        objective = check_fit(model, data.train, card.training, objective=named)
        check_fit(model, data.pool, what="evaluation", objective=objective)
        return self, objective

    def to_retrain(self, spec: ModelSpec, offline: bool) -> "Architecture":
        """Return what makes the models that a build began with. `spec` may name local paths."""
        return self

    def fresh(self, seed: int) -> nn.Module:
        """Return a model as it is before training, on the CPU."""
        return make_model(self.spec.name, *self.factory, seed)

    def random(self, seed: int) -> nn.Module:
        """Return a model that has learnt nothing, not even in pretraining."""
        with seeded(seed):
            if self.transformer and not self.own:
                return self.transformer.model()
            model, other = self.fresh(seed), self.fresh(seed + 1)
            if _undrawn(model, other):  # It starts from trained weights.
                for module in model.modules():
                    for name in ("reset_parameters", "_reset_parameters"):
                        getattr(module, name, lambda: None)()
                    initialise_anew(module)
        if names := _undrawn(model, other):
            raise ConfigError(
                f"The weights {', '.join(names[:3])} are the same under every seed, so the model "
                "cannot be randomized. Give their modules a reset_parameters method."
            )
        return model

    def blank(self, checkpoint: Path) -> nn.Module:
        """Return a model for `checkpoint` to fill. A card cannot make it larger than that."""
        factory, args = self.factory
        if args:
            require_size(self.spec.name, factory, args, checkpoint)
        return self.fresh(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class _FineTuned(Architecture):
    """A transformer while it is built, when its pretrained weights are at hand."""

    source: PretrainedSource

    @property
    def transformer(self) -> Transformer:
        return self.source.transformer

    @property
    def factory(self) -> tuple[Pretrained, Mapping[str, Any]]:
        return self._start, {}

    @property
    def origin(self) -> dict[str, str]:
        lora = self.transformer.args.lora  # No weight or shape shows its scale.
        return self.source.files.versions | ({"lora": lora.model_dump_json()} if lora else {})

    def fitted(
        self, card: Card, data: TaskData, objective: FullObjective
    ) -> tuple[Architecture, FullObjective]:
        is_chat = isinstance(data.train, TextExamples) and data.train.is_chat
        source = self.source.for_data(objective.num_outputs(data.train.labels), chat=is_chat)
        return Architecture.fitted(_FineTuned(self.spec, source=source), card, data, objective)

    @cached_property
    def _start(self) -> Pretrained:
        return self.source.start()


@dataclass(frozen=True, eq=False, kw_only=True)
class _Stored(Architecture):
    """A transformer as its bundle describes it. Only retraining asks for the pretrained model."""

    bundle: Bundle

    @cached_property
    def transformer(self) -> Transformer:
        args = TransformerArgs.parse(self.spec.args, "model.args")
        return self._readable(lambda: Transformer.stored(args, self.bundle))

    def to_retrain(self, spec: ModelSpec, offline: bool) -> Architecture:
        if str(spec.args["pretrained"]).startswith(LOCAL_PREFIX):
            raise ConfigError(
                f"{self.bundle.card.id} cannot retrain, as it began with a local pretrained model. "
                "Load it with Benchmark.from_config and the card that names that folder."
            )
        source = PretrainedSource.of(
            spec, offline=offline, pins=self.bundle.read_json(EVIDENCE)["origin"]
        )
        return _FineTuned(self.spec, source=replace(source, transformer=self.transformer))

    def blank(self, checkpoint: Path) -> nn.Module:
        def make() -> nn.Module:
            # In torch 2.6 this first import fails on the meta device, where the size is taken.
            self.transformer.model_class()
            require_size(self.spec.name, self.transformer.model, {}, checkpoint)
            with torch.random.fork_rng(devices=[]):
                return self.transformer.model(initialised=False)

        return self._readable(make)

    def _readable(self, make: Callable[[], Any]) -> Any:
        try:
            return make()
        except TdahubError:
            raise
        except Exception as error:  # transformers and tokenizers raise errors of every kind
            raise IntegrityError(
                f"Cannot make the model that {self.bundle.card.id} describes in {MODEL}/: {error}"
            ) from error


@dataclass(frozen=True, eq=False, kw_only=True)
class _Pinned(_Stored):
    """That of a slim bundle: its vocabulary and frozen weights are the pretrained model's.

    The bundle holds the hashes of those weights, and of the tokens of its rows.
    """

    @cached_property
    def transformer(self) -> Transformer:
        pins = self.bundle.read_json(EVIDENCE)["origin"]
        found = PretrainedSource.of(self.spec, offline=self.offline, pins=pins).transformer
        vocabulary = found.reader.files().get(TOKENIZER)
        return self._readable(lambda: Transformer.stored(found.args, self.bundle, vocabulary))

    def blank(self, checkpoint: Path) -> nn.Module:
        trained = self.bundle.checkpoints[-1]
        if (digest := frozen_hash(trained)) and not (path := frozen_file(trained)).is_file():
            frozen = frozen_weights(self.to_retrain(self.spec, self.offline).fresh(0))
            if hash_tensors(frozen) != digest:
                raise IntegrityError(
                    f"The weights of {self.spec.args['pretrained']} are not those that "
                    f"{self.bundle.card.id} was built on. {build_locally(self.bundle)}"
                )
            save_frozen(path, frozen)
        return super().blank(checkpoint)


@dataclass(frozen=True, eq=False, kw_only=True)
class _OwnTransformer(Architecture):
    """The user's model, which reads its rows as the `named` pretrained one does."""

    named: Architecture

    @property
    def transformer(self) -> Transformer | None:
        return self.named.transformer

    @property
    def factory(self) -> tuple[ModelFactory, Mapping[str, Any]]:
        if not self.own:
            raise ConfigError("This benchmark has its author's own model. Pass that as model=.")
        return self.own, {}

    @property
    def origin(self) -> dict[str, str]:
        return self.named.origin


def _undrawn(model: nn.Module, other: nn.Module) -> list[str]:
    """Name the matrices that two seeds leave equal, other than constant ones."""
    pairs = zip(model.named_parameters(), other.parameters(), strict=True)
    return [
        name
        for (name, mine), theirs in pairs
        if mine.ndim > 1 and torch.equal(mine, theirs) and len(mine.unique()) > 2
    ]


def architecture_for(
    spec: ModelSpec, own: ModelFactory | None, bundle: Bundle | None
) -> Architecture:
    """Return the architecture of `bundle` or, without one, that of a build."""
    if spec.name != TRANSFORMERS:
        return Architecture(spec, own)
    if bundle is None:
        if own and (unused := spec.args.keys() & {"lora", "freeze", "dropout", "num_outputs"}):
            raise ConfigError(f"model= is used as it is. Remove model.args.{min(unused)}.")
        named: Architecture = _FineTuned(spec, source=PretrainedSource.of(spec))
        return _OwnTransformer(spec, own, named=named) if own else named
    named = (_Pinned if bundle.is_slim else _Stored)(spec, bundle=bundle)
    if "model" in bundle.read_json(EVIDENCE).get("origin", {}):
        return _OwnTransformer(spec, own, named=named)
    if own:
        raise ConfigError(f"{bundle.card.id} holds its own architecture. Leave out model=.")
    return named
