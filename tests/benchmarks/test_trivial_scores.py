import pytest
import torch
from torch.nn import functional as F

from tdahub import Explainer
from tdahub.benchmarks.benchmark import loaded_of
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.explain.attribution import passes_of
from tdahub.errors import ConfigError
from tdahub.explainers import BM25, InputSimilarity, SameLabel
from tdahub.explainers.baselines import QueryBlind


def attributions(bench, cls, **kwargs):
    (only,) = passes_of(loaded_of(bench), Method(cls, kwargs), bench.queries(5), 0)
    return torch.cat(list(only.blocks()))


def test_query_blind_scores_are_the_rows_own_losses_and_margins(digits):
    bench = digits("shortcut_detection")
    inputs, labels = bench.train_dataset.take(torch.arange(len(bench.train_dataset)))
    losses = F.cross_entropy(bench.model(inputs).double(), labels, reduction="none").detach()
    found = attributions(bench, QueryBlind, by="loss", sign=-1)
    torch.testing.assert_close(found.double(), -losses.expand(5, -1), rtol=1e-3, atol=1e-6)
    margins = attributions(bench, QueryBlind, by="margin")[0].double()
    torch.testing.assert_close(margins.sigmoid(), (-losses).exp(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("cls", "kwargs"), [(InputSimilarity, {}), (QueryBlind, {"sign": -1})])
def test_within_the_label_its_rows_come_first_and_keep_their_order(digits, cls, kwargs):
    bench = digits("class_detection")
    plain, same = attributions(bench, cls, **kwargs), attributions(bench, SameLabel).bool()
    within = attributions(bench, cls, **kwargs, within_label=True)
    assert (within[same] > 0).all()
    assert not within[~same].any()
    for before, after, rows in zip(plain, within, same, strict=True):
        assert torch.equal(before[rows].argsort(stable=True), after[rows].argsort(stable=True))


def test_bm25_within_the_label_puts_a_row_with_no_shared_word_above_other_labels():
    texts, labels = [[1, 2], [1, 2], [3, 4]], [0, 1, 1]
    rows = [({"input_ids": torch.tensor(t)}, y) for t, y in zip(texts, labels, strict=True)]
    query = {"input_ids": torch.tensor([[1, 2]])}, torch.tensor([1])
    (scores,) = BM25(torch.nn.Identity(), rows, within_label=True).explain(*query)
    assert scores[1] > scores[2] > scores[0]


def test_a_table_shows_the_member_of_each_family_that_did_best_on_the_tune_split(digits):
    bench = digits("shortcut_detection")
    blind = bench.compare({"label": SameLabel}, max_eval_n=20).results["query_blind"]
    on_tune = bench.evaluate(QueryBlind, blind.expl_kwargs, max_eval_n=20, split="tune")
    assert len(blind.trials) == 8
    assert on_tune["score"] == max(trial["score"] for trial in blind.trials)
    assert blind.split == "test"
    assert blind["score"] > 0.95


class Peaked(Explainer):
    """Right about the label, under noise that is least where `x` is `peak`."""

    grid = {"x": [1, 2, 3, 4], "y": [0, 1]}

    def __init__(self, model, train_dataset, x=1, y=0, peak=3):
        self.same, self.noise = SameLabel(model, train_dataset), 1000 * abs(x - peak)

    def explain(self, test_data, targets):
        same = self.same.explain(test_data, targets)
        return same + self.noise * torch.rand(same.shape)


def test_tuning_adds_a_row_beside_the_default_and_warns_at_the_grids_edge(digits):
    methods = {"in": Peaked, "out": (Peaked, {"peak": 4, "y": 1}), "plain": SameLabel}
    found = digits("class_detection").compare(methods, tune=True, baselines=False, max_eval_n=30)
    assert list(found.results) == ["in", "in tuned", "out", "out tuned", "plain"]
    inside, outside = found.results["in tuned"], found.results["out tuned"]
    assert (inside.expl_kwargs["x"], len(inside.trials), inside["score"]) == (3, 8, 1)
    assert (outside.expl_kwargs, len(outside.trials)) == ({"peak": 4, "y": 1, "x": 4}, 4)
    assert found.results["in"]["score"] < 0.6
    assert "a wider one may score more: x of out tuned (on class)." in found.to_markdown()


def test_no_method_in_a_table_gets_more_tries_than_the_others(digits):
    greedy = type("Greedy", (Peaked,), {"grid": {"x": range(13)}})
    with pytest.raises(ConfigError, match="has 13 points"):
        digits("class_detection").compare({"greedy": greedy}, tune=True)
    assert len(digits("class_detection").tune(greedy, greedy.grid, max_eval_n=2).trials) == 13


def test_built_in_grids_are_full_unless_they_try_the_temperature_alone():
    from tdahub import explainers
    from tdahub.benchmarks.evaluate.grid_search import GRID_SIZE, declared_points

    sizes = {len(declared_points(Method(getattr(explainers, name)))) for name in explainers.__all__}
    assert sizes == {0, 4, GRID_SIZE}
