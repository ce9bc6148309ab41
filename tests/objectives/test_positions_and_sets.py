import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F

from tdahub.errors import ConfigError
from tdahub.objectives.resolving import resolve_objective

MULTI_LABEL, TAGGING = map(resolve_objective, ("multi_label", "tagging"))


def drawn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_multi_label_sums_the_logistic_loss_and_reports_scikit_learns_f1(dtype):
    logits, labels = drawn(9, 4), (drawn(4, 9).T > 0).to(dtype)
    expected = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
    torch.testing.assert_close(MULTI_LABEL.loss(logits, labels), expected.sum(1))
    f1 = f1_score(labels.long(), logits > 0, average="micro")
    assert MULTI_LABEL.quality(logits, labels) == {"micro_f1": pytest.approx(f1)}


@pytest.mark.parametrize("shape", [(4, 3, 3), (4, 5, 3), (4, 3, 3, 3), (4, 3, 2, 5)])
def test_tagging_sums_the_cross_entropy_of_tokens_or_pixels(shape):
    logits = drawn(*shape)
    classes_first = logits.mT if len(shape) == 3 else logits
    tags = (classes_first.roll(1, 0) + classes_first).argmax(1)
    tags[0], tags[1, 0] = -100, -100
    expected = F.cross_entropy(classes_first, tags, reduction="none").flatten(1).sum(1)
    torch.testing.assert_close(TAGGING.loss(logits, tags), expected)
    stored = TAGGING.forward(nn.Identity(), logits, tags)
    torch.testing.assert_close(TAGGING.outcomes(stored[None, None], tags)[0, 0], -expected)
    for outputs in (stored, logits):
        torch.testing.assert_close(TAGGING.mean_loss(outputs, tags), expected.mean())
    right = (classes_first.argmax(1) == tags)[tags >= 0].double().mean().item()
    assert TAGGING.quality(stored, tags) == {"tag_accuracy": pytest.approx(right)}


@pytest.mark.parametrize(
    ("objective", "outputs", "labels", "message"),
    [
        (MULTI_LABEL, drawn(3, 3), torch.ones(3), r"labels \[3\]"),
        (MULTI_LABEL, drawn(3, 2), torch.full((3, 2), 2), "label is 2"),
        (TAGGING, drawn(2, 3, 5), torch.ones(2, 5).long(), "Transpose"),
        (TAGGING, drawn(2, 3), torch.ones(2).long(), r"outputs are \[2, 3\]"),
        (TAGGING, drawn(2, 3, 4, 4), torch.full((2, 4, 4), 255), "label is 255.*−100"),
        (TAGGING, drawn(2, 3, 4, 4).softmax(1), torch.ones(2, 4, 4).long(), "last softmax"),
    ],
)
def test_labels_that_do_not_fit_are_refused(objective, outputs, labels, message):
    with pytest.raises(ConfigError, match=message):
        objective.check(outputs, labels)


def test_multi_label_refuses_probabilities():
    with pytest.raises(ConfigError, match="last sigmoid"):
        MULTI_LABEL.check_model(nn.Sequential(nn.Linear(2, 3), nn.Sigmoid()), drawn(2, 2))
