"""Small trained models and their data, to try an explainer on."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdahub._randomness import seeded
from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.data.table import Table
from tdahub.data.tokenizing import tokenize
from tdahub.models.architectures import MLP
from tdahub.models.calling import logits_of
from tdahub.models.generation import answer_log_probs
from tdahub.objectives.base import FullObjective
from tdahub.training.retraining import Retraining
from tdahub.training.trainer import Trainer
from tdahub.training.workers import Workers

# The recipe of the problem on tensors.
TRAINING = Training.model_validate(
    {
        "optimizer": "sgd",
        "lr": 0.2,
        "epochs": 200,
        "batch_size": 60,
        "num_checkpoints": 2,
        "optimizer_kwargs": {"weight_decay": 0.02},
    }
)
_TEXT_TRAINING = TRAINING.model_copy(update={"epochs": 20})


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    data: Any
    states: list[dict[str, Any]]  # the checkpoints
    training: Training = TRAINING
    tokenizer: Any = None
    untrained: nn.Module | None = None

    def trainer(self, objective: FullObjective) -> Trainer | None:
        """Return what replays the model's training, unless the model is the caller's own."""
        if self.untrained is None:
            return None
        make, data, cpu = partial(copy.deepcopy, self.untrained), self.data, torch.device("cpu")
        retraining = Retraining(make, {}, self.training, data, data, cpu, objective=objective)
        return Trainer(lambda: retraining, 0, Workers(1))


@cache
def default_problem(kind: str) -> Problem:
    """Return 60 examples, and a model trained on them with two checkpoints."""
    with seeded(0), torch.inference_mode(False), torch.enable_grad():
        return _clusters() if kind == "tensors" else _sentences(kind == "generation")


def _clusters() -> Problem:
    labels = torch.arange(60) % 3
    inputs = 0.6 * torch.randn(3, 10)[labels] + torch.randn(60, 10)
    model = MLP(10, [16], 3)
    untrained = copy.deepcopy(model)
    states = _trained(model, TRAINING, lambda: nn.functional.cross_entropy(model(inputs), labels))
    return Problem(model.eval(), Examples(inputs, labels), states, untrained=untrained)


def _sentences(generation: bool) -> Problem:
    """A sentence has 2 to 8 words of its class's topic; for generation the last is the answer."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[BOS]", *(first + second for first in "bdk" for second in "aeiouy")]
    splitter = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[PAD]"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="[PAD]", bos_token="[BOS]", model_max_length=32
    )
    labels = torch.arange(60) % 3
    sentences = [
        " ".join(words[2 + 6 * label + pick] for pick in torch.randint(6, (2 + row % 7,)).tolist())
        for row, label in enumerate(labels.tolist())
    ]
    texts = [text.rsplit(" ", 1) if generation else [text] for text in sentences]
    table = Table(torch.empty(60, 0), labels, np.array(texts, dtype=object))
    data = tokenize(table, tokenizer, generation=generation, where="the default problem")
    config = transformers.AutoConfig.for_model(
        "gpt2" if generation else "bert",
        **dict.fromkeys(["hidden_size", "intermediate_size"], 16),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 2),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], 1),
        vocab_size=len(words),
        max_position_embeddings=32,
        num_labels=3,
        initializer_range=0.2,
    )
    head = "AutoModelForCausalLM" if generation else "AutoModelForSequenceClassification"
    model = getattr(transformers, head).from_config(config).eval()
    for module in model.modules():  # so that a replay, in training mode, takes the same steps
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    untrained, (inputs, targets) = copy.deepcopy(model), data.take(torch.arange(60))

    def loss() -> Tensor:
        if generation:
            return -answer_log_probs(model, inputs, targets).mean()
        return nn.functional.cross_entropy(logits_of(model, inputs), targets)

    states = _trained(model, _TEXT_TRAINING, loss)
    return Problem(model, data, states, _TEXT_TRAINING, tokenizer, untrained)


def _trained(model: nn.Module, recipe: Training, loss: Callable[[], Tensor]) -> list[Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, weight_decay=0.02)
    states = []
    for _ in range(2):
        for _ in range(recipe.epochs // 2):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        states.append(copy.deepcopy(model.state_dict()))
    return states
