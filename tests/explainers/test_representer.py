import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from tdahub._randomness import seeded
from tdahub.errors import ExplainerError
from tdahub.explainers import RepresenterPoints
from tdahub.models.architectures import LeNet
from tests.explainers.hard_models import MODELS, make_case
from tests.explainers.naive import assert_close, last_features

NO_CLASSIFIER = ("tied_embedding",)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NO_CLASSIFIER])
def test_it_equals_the_terms_of_scikit_learns_refit(name):
    case = make_case(name)
    inputs, labels = default_collate(case.data)
    features, logits = last_features(case.model, inputs)
    features, wanted = nn.functional.pad(features, (0, 1), value=1), logits.softmax(1)
    strength = 1 / (2 * 0.01 * float(features.square().mean()) * 11)
    refit = LogisticRegression(C=strength, fit_intercept=False, solver="newton-cg", tol=1e-11)
    refit.fit(np.repeat(features.numpy(), 3, 0), np.tile([0, 1, 2], 11), wanted.flatten().numpy())
    alphas = (wanted - torch.tensor(refit.predict_proba(features.numpy()))).T * strength
    queries = nn.functional.pad(last_features(case.model, case.queries[0])[0], (0, 1), value=1)

    explainer = RepresenterPoints(case.model, case.data, damping=0.01)
    scores, targets = explainer.explain(*case.queries), case.queries[1]
    assert_close(scores, queries @ features.T * alphas[targets], 1e-5)
    assert_close(scores.sum(1), (queries * torch.tensor(refit.coef_)[targets]).sum(1), 1e-5)
    assert_close(explainer.self_influence(), explainer.explain(inputs, labels).diagonal())


def test_quandas_arguments_name_the_default_layers_and_store_nothing(tmp_path):
    with seeded(0):
        model, x, y = LeNet(), torch.randn(30, 1, 28, 28), torch.randint(10, (30,))
    names = {"features_layer": "relu_4", "classifier_layer": "fc_3", "epoch": 100, "batch_size": 8}
    named = RepresenterPoints(model, TensorDataset(x, y), model_id="m", cache_dir=tmp_path, **names)
    plain = RepresenterPoints(model, TensorDataset(x, y), layers=["fc_3"])
    assert torch.equal(named.explain(x, y), plain.explain(x, y))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tied_embedding", {}, "one linear layer"),
        ("mlp", {"classifier_layer": "0"}, "one linear layer"),
        ("mlp", {"layers": ["0", "2"]}, "one linear layer"),
        ("mlp", {"epoch": 1}, "did not converge in 1 step"),
    ],
)
def test_what_cannot_be_refitted_is_refused(name, options, message):
    case = make_case(name)
    with pytest.raises(ExplainerError, match=message):
        RepresenterPoints(case.model, case.data, **options).explain(*case.queries)
