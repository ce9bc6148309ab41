"""A model, a training recipe and task arguments that are likely to work on a user's data."""

import math
from typing import Any

from tdahub.benchmarks.core.registry import TASK_CLASSES
from tdahub.benchmarks.core.task import ClassifierTask
from tdahub.data.table import Table
from tdahub.data.text.chat import Conversation
from tdahub.errors import ConfigError, suggest
from tdahub.metrics import TaskType
from tdahub.objectives.base import FullObjective

TASKS = (
    TaskType.CLASS_DETECTION,
    TaskType.LINEAR_DATAMODELING,
    TaskType.MISLABELING_DETECTION,
    TaskType.MODEL_RANDOMIZATION,
    TaskType.SHORTCUT_DETECTION,
    TaskType.SUBCLASS_DETECTION,
    TaskType.TOP_K_CARDINALITY,
)
_ENCODER = {
    "pretrained": "sentence-transformers/all-MiniLM-L6-v2",
    "revision": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "head": "classification",
    "freeze": 4,
}
_CHAT = {
    "pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "freeze": 26,
}
_LENET_SIDE, _RESNET_SIDE = 28, 32
# ChatML, as that model reads it, with tools, their calls and reasoning.
_CHAT_WITH_TOOLS = r"""{%- if tools %}
{{- '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' ~ message.role ~ '\n' }}
{%- if message.reasoning_content %}
{{- '<think>' ~ message.reasoning_content ~ '</think>' }}
{%- endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def tasks_for(objective: FullObjective) -> list[str]:
    has_classes = objective.labels == "classes"
    return [str(t) for t in TASKS if has_classes or not issubclass(TASK_CLASSES[t], ClassifierTask)]


def task_named(name: str | None, objective: FullObjective) -> str:
    """Return the task of that name or, without one, the objective's default."""
    able = tasks_for(objective)
    task = able[0] if name is None else name.strip().lower().replace("-", "_")
    if task not in TASKS:
        raise ConfigError(
            f"tdahub init writes no card for the task {name!r}. {suggest(task, map(str, TASKS))}"
        )
    if task not in able:
        raise ConfigError(
            f"{task} is scored by the classes of rows, and the objective {objective.name} has "
            f"none. Choose one of {', '.join(able)}; or, if the labels are classes, list their "
            "column with --categorical."
        )
    return task


def image_transforms(grey: bool, *, pretrained: bool) -> list[dict[str, Any]]:
    if pretrained:  # Its own preprocessing starts from images of one size.
        return [{"channels": 3}, {"resize": [256, 256]}]
    side = _LENET_SIDE if grey else _RESNET_SIDE
    normalize = {"mean": 0.5, "std": 0.5}
    return [{"channels": 1 if grey else 3}, {"resize": [side, side]}, {"normalize": normalize}]


def recipe_for(
    task: str, objective: FullObjective, train: Table, pretrained: str | None
) -> dict[str, Any]:
    """Return a card's ``model``, ``training`` and ``task_args``."""
    classes, rows = int(train.labels.max()) + 1, len(train)
    if objective.name == "binary" and classes != 2:
        raise ConfigError(f"The objective binary needs two classes, and there are {classes}.")
    merged = task == TaskType.SUBCLASS_DETECTION
    outputs = {"num_outputs": 2 if merged else objective.num_outputs(train.labels)}
    args: dict[str, Any]
    if objective.name == "generation" and train.texts is not None:
        name, args = "transformers", {"pretrained": pretrained} if pretrained else _CHAT
        args = args | {"head": "causal_lm", "lora": {"r": 8}, "max_length": 256}
        if not pretrained and any(Conversation.parse(x).is_rich for (x,) in train.texts):
            args["chat_template"] = _CHAT_WITH_TOOLS
        training = _training("adamw", 1e-3, rows, steps=30, most=3) | {"batch_size": 16}
    elif pretrained and train.texts is None:
        name, args = "transformers", {"pretrained": pretrained, "head": "image_classification"}
        training = _training("adamw", 3e-5, rows, steps=200, most=10)
    elif train.texts is not None:
        own = {"pretrained": pretrained, "head": "classification"}
        name, args = "transformers", own if pretrained else _ENCODER
        training = _training("adamw", 3e-5 if pretrained else 3e-4, rows, steps=200, most=10)
    elif train.row_shape not in ([1, _LENET_SIDE, _LENET_SIDE], [3, *train.row_shape[-2:]]):
        width = math.prod(train.row_shape)
        name, args = "mlp", {"in_features": width, "hidden": [64], **outputs}
        training = _training("adam", 0.005, rows, steps=1000, most=50)
    elif train.row_shape[0] == 1:
        name, args = "lenet", outputs
        training = _training("adam", 0.003, rows, steps=1000, most=30)
    else:
        name, args = "resnet9", {**outputs, "width": 16}
        training = _training("adam", 0.005, rows, steps=600, most=20)
    task_args = _task_args(task, train, classes)
    if "subsets" in task_args and name == "mlp" and objective.name != "classification":
        task_args["seeds"] = 3  # A noise ceiling needs several.
    return {"model": {"name": name, "args": args}, "training": training, "task_args": task_args}


def _training(optimizer: str, lr: float, rows: int, *, steps: int, most: int) -> dict[str, Any]:
    """Train for about `steps` steps, but for at least 3 epochs and at `most` that many."""
    batch_size = 32 if rows < 20_000 else 128
    return {
        "optimizer": optimizer,
        "lr": lr,
        "scheduler": "linear",
        "epochs": min(max(math.ceil(steps * batch_size / rows), 3), most),
        "batch_size": batch_size,
        "num_checkpoints": 3,
    }


def _task_args(task: str, train: Table, classes: int) -> dict[str, Any]:
    is_text, is_image = train.texts is not None, train.inputs.ndim == 4
    if task == TaskType.LINEAR_DATAMODELING:
        return {"subsets": 20 if is_text or is_image else 50, "alpha": 0.5}
    if task == TaskType.MISLABELING_DETECTION:
        if len(train) < 20:
            raise ConfigError(f"{task} needs 20 training rows or more, and there are {len(train)}.")
        return {"fraction": 0.1 if len(train) >= 50 else 0.25}
    if task == TaskType.SUBCLASS_DETECTION:
        if classes < 3:
            raise ConfigError(f"{task} merges classes, and needs more than {classes}.")
        return {"n_groups": 2}
    if task == TaskType.SHORTCUT_DETECTION:
        if not (is_text or is_image):
            raise ConfigError(f"{task} marks images or text, and this is a table of numbers.")
        return {"label": 0, "fraction": 0.5, **({"trigger": "cf"} if is_text else {"size": 8})}
    return {}
