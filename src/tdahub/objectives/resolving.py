"""From a name, a card or a user's object to an objective, and the default without one."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tdahub.config.card import Card, ObjectiveSpec
from tdahub.errors import ConfigError
from tdahub.objectives.base import OBJECTIVES, FullObjective, Objective
from tdahub.objectives.binary import Binary
from tdahub.objectives.classification import Classification
from tdahub.objectives.generation import Generation
from tdahub.objectives.own import own_objective
from tdahub.objectives.tagging import Tagging

ObjectiveLike = Objective | ObjectiveSpec | Mapping[str, Any] | str


def resolve_objective(given: ObjectiveLike) -> FullObjective:
    """Return the objective of a name, of ``{name, args}`` or of an instance."""
    made: Any = given
    spec = ObjectiveSpec(name=type(given).__name__, args={})
    if isinstance(given, str | Mapping | ObjectiveSpec):
        spec = ObjectiveSpec.parse(given, "The objective")
        try:
            made = OBJECTIVES[spec.name](**spec.args)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"objective.args {spec.args} do not fit {spec.name!r}: {error}"
            ) from error
    if not isinstance(made, Objective):
        raise ConfigError(
            "An objective is a name, or an instance of a subclass of tdahub.objectives.Objective, "
            f"not {made!r:.80}."
        )
    return made if isinstance(made, FullObjective) else own_objective(made, spec.name, spec.args)


def card_objective(card: Card, given: ObjectiveLike | None = None) -> FullObjective:
    """Return `given`, or else the card's objective, or else the default that the card shows.

    Only a model's outputs show for certain that it has one logit: see `default_objective`.
    """
    generates = card.kind == "generation"
    if (named := card.objective if given is None else given) is None:
        if generates:
            return Generation()
        if card.kind == "words":
            return Tagging()
        return Binary() if card.model.args.get("num_outputs") == 1 else Classification()
    objective = resolve_objective(named)
    if card.kind != "tensors":  # Only the rows show whether a user's numbers are tokens.
        require_suited(objective, generates)
    if card.model.head and (card.kind == "words") != isinstance(objective, Tagging):
        raise ConfigError(
            "The objective tagging and head: token_classification go together, and this card has "
            f"{objective.name} and head: {card.model.head}."
        )
    return objective


def default_objective(outputs: Tensor) -> FullObjective:
    """Return the objective of outputs ``[B, ...]``. Its `check` refuses labels that do not fit."""
    return Binary() if outputs[0].numel() == 1 else Classification()


def require_suited(objective: FullObjective, generates: bool) -> None:
    if generates != isinstance(objective, Generation):
        raise ConfigError(
            "The objective generation is for a language model and its answers, which take "
            f"no other. Here the objective is {objective.name}, and the targets are "
            f"{'' if generates else 'not '}answers."
        )
