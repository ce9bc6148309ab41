import pytest
import torch

from tdahub import explainers
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
from tdahub.testing import check_explainer, parametrize_with_checks
from tests.explainers.hard_models import make_case

NOT_FOR_TENSORS = (
    "Explainer",
    "Gradients",
    "GradientBatch",
    "GradientOptions",
    "BM25",
    "Embedding",
    "LeaveOneOut",
)
# These are checked beside their other tests, on shorter runs.
REPLAYING = ("Unrolled", "SOURCE")
NATIVE = [
    getattr(explainers, n) for n in explainers.__all__ if n not in NOT_FOR_TENSORS + REPLAYING
]


@parametrize_with_checks(NATIVE)
def test_native_explainers_keep_the_contract(check):
    check()


def spoiled(spoil):
    class Spoiled(GradDot):
        self_influence = GradDot.self_influence

        def explain(self, test_data, targets):
            return spoil(self, test_data, super().explain(test_data, targets))

    return Spoiled


def leave_in_train_mode(explainer, _, scores):
    explainer.model.train()
    return scores


def leave_a_hook(explainer, _, scores):
    explainer.model.fc_1.register_forward_hook(lambda *_: None)
    return scores


def leave_other_weights(explainer, _, scores):
    explainer.checkpoints_load_func(explainer.model, explainer.checkpoints[0])
    return scores


def wipe_queries(_, queries, scores):
    queries.zero_()
    return scores


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        ("shape", lambda e, x, scores: scores.T),
        ("shape", lambda e, x, scores: scores.squeeze()),
        ("shape", lambda e, x, scores: None),
        ("finite", lambda e, x, scores: scores.log()),
        ("sign", lambda e, x, scores: -scores),
        ("sign", lambda e, x, scores: torch.zeros_like(scores)),
        ("seed", lambda e, x, scores: scores + torch.rand(scores.shape)),
        ("batch_size", lambda e, x, scores: scores / len(scores)),
        ("order", lambda e, x, scores: scores.cumsum(0)),
        ("self_influence", lambda e, x, scores: 2 * scores),
        ("model_unchanged", leave_in_train_mode),
        ("model_unchanged", leave_a_hook),
        ("model_unchanged", leave_other_weights),
        ("queries_unchanged", wipe_queries),
    ],
)
def test_each_fault_is_reported_under_its_check(check, spoil):
    with pytest.raises(AssertionError, match=f"\n  {check}: "):
        check_explainer(spoiled(spoil))


def test_a_check_is_skipped_by_the_caller_or_the_class():
    doubled = spoiled(lambda e, x, scores: 2 * scores)
    check_explainer(doubled, skip={"self_influence": "it is halved on purpose"})
    doubled.inapplicable_checks = {"self_influence": "it is halved on purpose"}
    check_explainer(doubled)
    with pytest.raises(ConfigError, match="Did you mean 'sign'"):
        check_explainer(doubled, skip={"sing": ""})


def test_a_class_need_not_inherit_and_may_return_arrays():
    class Plain:
        def __init__(self, model, train_dataset, device, training):
            assert (device, training.lr) == ("cpu", 0.2)
            self.inputs = torch.stack([inputs for inputs, _ in train_dataset])

        def explain(self, test_data, targets):
            return (test_data @ self.inputs.T).numpy()

        def self_influence(self, batch_size):
            return self.inputs.square().sum(1).numpy()

    check_explainer(Plain)
    del Plain.self_influence
    with pytest.raises(AssertionError, match="no self_influence method"):
        check_explainer(Plain)


def test_the_checks_take_ones_own_model_and_data():
    case = make_case("dict_inputs", n=20)
    check_explainer(GradDot, model=case.model, train_dataset=case.data)
    with pytest.raises(ConfigError, match="both model and train_dataset"):
        check_explainer(GradDot, model=case.model)


@pytest.mark.parametrize("kind", ["text", "generation"])
@pytest.mark.parametrize("name", ["BM25", "Random", "Similarity", "TracIn", "DataInf"])
def test_native_explainers_keep_the_contract_on_text(name, kind):
    check_explainer(getattr(explainers, name), kind=kind)


def test_scores_that_depend_on_padding_are_reported():
    class CountsPadding(explainers.BM25):
        def explain(self, test_data, targets):
            return super().explain(test_data, targets) + test_data["attention_mask"][:, :1]

    with pytest.raises(AssertionError, match="padding: padding on the left"):
        check_explainer(CountsPadding, kind="generation")
