"""The names of the built-in tasks. Any other string names a task of the user's own."""

from enum import StrEnum, auto


class TaskType(StrEnum):
    """A built-in task. Each member equals its name in lower case, as a card spells it."""

    CLASS_DETECTION = auto()
    SUBCLASS_DETECTION = auto()
    MISLABELING_DETECTION = auto()
    SHORTCUT_DETECTION = auto()
    MIXED_DATASETS = auto()
    LINEAR_DATAMODELING = auto()
    TOP_K_CARDINALITY = auto()
    MODEL_RANDOMIZATION = auto()
    IN_CONTEXT_DATAMODELING = auto()
    MRR = auto()
    RECALL_AT_K = auto()
    TAIL_PATCH = auto()
    LEAVE_ONE_OUT = auto()
    COUNTERFACTUAL_REMOVAL = auto()
    DATA_SELECTION = auto()
