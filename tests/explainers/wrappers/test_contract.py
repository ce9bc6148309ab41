import copy
import gc
import sys

import pytest
import torch
from torch import nn

from tdahub.errors import ExplainerError
from tdahub.explainers import GradDot, wrappers
from tdahub.explainers.wrappers import (
    TRAK,
    CaptumArnoldi,
    CaptumSimilarity,
    CaptumTracInCP,
    CaptumTracInCPFast,
    Dattri,
    Kronfluence,
)
from tdahub.testing import check_explainer, parametrize_with_checks
from tests.explainers.hard_models import make_case
from tests.explainers.wrappers.problems import mlp

CONVEX = {"layers": "fc_2", "regularization": 0.01}
LISSA = {"attributor": "if_lissa", "recursion_depth": 5, "batch_size": 4}
ON_DISK = [
    (CaptumSimilarity, {"layers": "fc_1"}),
    (TRAK, {"proj_dim": 64}),
    (Kronfluence, {}),
]


@parametrize_with_checks(
    [
        CaptumSimilarity,
        (CaptumArnoldi, {"arnoldi_dim": 20, "projection_dim": 10, "precompute_data_ratio": 0.5}),
        CaptumTracInCP,
        (CaptumTracInCP, {"layers": ["fc_1"], "sample_wise_grads_per_batch": False}),
        CaptumTracInCPFast,
        (TRAK, {"proj_dim": 128}),
        (TRAK, {"proj_dim": 32, "measurement": "log_prob"}),
        (Dattri, {"attributor": "grad_dot"}),
        (Dattri, {"attributor": "grad_cos"}),
        (Dattri, {"attributor": "tracin"}),
        (Dattri, {"attributor": "trak", "projector_kwargs": {"proj_dim": 32}}),
        (Dattri, {"attributor": "if_explicit", **CONVEX}),
        (Dattri, {"attributor": "if_cg", **CONVEX, "regularization": 0.1}),
        (Dattri, {"attributor": "if_arnoldi", "max_iter": 20, "proj_dim": 15, **CONVEX}),
        (Dattri, {"attributor": "if_datainf"}),
        (Dattri, {"attributor": "if_ekfac"}),
        (Dattri, {"attributor": "rps", "epoch": 5}),
    ]
)
def test_wrappers_keep_the_contract(check):
    check()


def test_kronfluence_keeps_the_contract():
    check_explainer(Kronfluence)


def test_lissa_keeps_the_contract_but_for_its_sampling():
    sampled = "dattri draws each query's batches from one stream"
    check_explainer(
        Dattri, LISSA, skip=dict.fromkeys(["batch_size", "order", "self_influence"], sampled)
    )


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("CaptumSimilarity", "captum", "captum"),
        ("CaptumArnoldi", "captum", "captum"),
        ("CaptumTracInCP", "captum", "captum"),
        ("CaptumTracInCPFast", "captum", "captum"),
        ("TRAK", "trak", "trak"),
        ("Kronfluence", "kronfluence", "kronfluence"),
        ("Dattri", "dattri", "dattri"),
    ],
)
def test_a_missing_library_names_its_extra(name, package, extra, monkeypatch):
    for module in {package, *(m for m in sys.modules if m.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ExplainerError, match=rf"pip install 'tdahub\[{extra}\]'"):
        getattr(wrappers, name)(*mlp().given)


@pytest.mark.parametrize(("cls", "kwargs"), ON_DISK)
def test_a_cache_never_serves_another_model(cls, kwargs, tmp_path):
    model, data, checkpoints, load = mlp().given
    other = copy.deepcopy(model)
    load(other, checkpoints[0])
    shared = {**kwargs, "cache_dir": tmp_path, "model_id": "same", "load_from_disk": True}
    first = cls(model, data, **shared)
    before = first.explain(*mlp().queries)
    second = cls(other, data, **shared).explain(*mlp().queries)
    assert not torch.allclose(second, before, rtol=0.01)
    torch.testing.assert_close(second, cls(other, data, **kwargs).explain(*mlp().queries))
    torch.testing.assert_close(first.explain(*mlp().queries), before)
    del first
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cls", "kwargs"),
    [(CaptumArnoldi, {"arnoldi_dim": 5}), (TRAK, {"proj_dim": 16}), (Dattri, LISSA)],
)
def test_the_seed_matters_and_the_callers_generator_is_untouched(cls, kwargs):
    state = torch.get_rng_state()
    first, second = (cls(*mlp().given, **kwargs, seed=s).explain(*mlp().queries) for s in (0, 1))
    assert not torch.allclose(first, second)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("cls", "kwargs"),
    [
        (CaptumSimilarity, {}),
        (CaptumArnoldi, {"arnoldi_dim": 5}),
        (TRAK, {"proj_dim": 16}),
        (Dattri, {"attributor": "if_datainf"}),
    ],
)
def test_the_last_checkpoint_is_explained_whatever_the_models_weights(cls, kwargs):
    model, data, checkpoints, load = mlp().given
    stale = copy.deepcopy(model)
    load(stale, checkpoints[0])
    scores = cls(stale, data, checkpoints, load, **kwargs).explain(*mlp().queries)
    torch.testing.assert_close(scores, cls(model, data, **kwargs).explain(*mlp().queries))


def test_one_dattri_projection_does_not_become_the_default_of_the_next():
    before = Dattri(*mlp().given, regularization=1.0).explain(*mlp().queries)
    Dattri(*mlp().given, projector_kwargs={"proj_dim": 8})
    assert torch.equal(Dattri(*mlp().given, regularization=1.0).explain(*mlp().queries), before)


@pytest.mark.parametrize(
    "name", ["in_place_relu", "called_twice", "tied", "grouped_and_strided", "other_norms"]
)
def test_captums_quick_gradients_are_never_used_where_they_are_wrong(name):
    case = make_case(name)
    explainer = CaptumTracInCP(case.model, case.data, sample_wise_grads_per_batch=True)
    expected = GradDot(case.model, case.data).explain(*case.queries)
    torch.testing.assert_close(explainer.explain(*case.queries), expected)


@pytest.mark.parametrize("name", ["called_twice", "tied", "frozen", "grouped_and_strided"])
def test_kronfluence_refuses_models_that_it_would_get_wrong(name):
    case = make_case(name)
    with pytest.raises(ExplainerError, match="differ from autograd"):
        Kronfluence(case.model, case.data)


def test_kronfluence_names_the_parameters_that_it_leaves_out(capsys):
    case = make_case("batch_norm_and_dropout")
    Kronfluence(case.model, case.data)
    assert "leaves out: 1.bias, 1.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cls", "model", "message"),
    [
        (TRAK, "dict_inputs", "one tensor"),
        (TRAK, "aliased_parameter", "swaps parameters by name"),
        (Dattri, "aliased_parameter", "swaps parameters by name"),
        (CaptumTracInCP, "frozen", "partly frozen"),
    ],
)
def test_a_model_that_the_library_cannot_take_is_refused(cls, model, message):
    case = make_case(model)
    with pytest.raises(ExplainerError, match=message):
        cls(case.model, case.data)


@pytest.mark.parametrize(
    ("cls", "kwargs", "message"),
    [
        (CaptumSimilarity, {"layers": "fc2"}, "Did you mean 'fc_2'"),
        (CaptumSimilarity, {"layers": ["fc_1", "fc_2"]}, "one layer"),
        (CaptumSimilarity, {"similarity_direction": "up"}, "'max' or 'min'"),
        (CaptumSimilarity, {"cache_dir": __file__}, "cannot write"),
        (CaptumArnoldi, {"precompute_data_ratio": 10}, "at most 1"),
        (CaptumArnoldi, {"arnoldi_tol": 1e9}, "Lower arnoldi_tol"),
        (CaptumTracInCP, {"layers": "relu_1"}, "no trainable parameter"),
        (CaptumTracInCP, {"loss_fn": nn.functional.cross_entropy}, "one number for each example"),
        (CaptumTracInCP, {"measurement": "loss"}, "Unknown measurement"),
        (CaptumTracInCPFast, {"final_fc_layer": "fc_1"}, "last linear layer"),
        (TRAK, {"proj_dim": 10**6}, "lower proj_dim"),
        (TRAK, {"grad_wrt": ["fc_1.weights"]}, "Did you mean 'fc_1.weight'"),
        (Kronfluence, {"factor_args": {"strategie": "kfac"}}, "strategie"),
        (TRAK, {"proj_type": "round"}, "round"),
        (TRAK, {"projector": "gpu"}, "Unknown projector"),
        (Dattri, {"attributor": "if_explict"}, "Did you mean 'if_explicit'"),
        (Dattri, {"attributor": "if_cg", "regularisation": 1}, "Did you mean 'regularization'"),
        (Dattri, {"attributor": "if_explicit", "memory_gb": 0.001}, "name fewer layers"),
        (Dattri, {"attributor": "trak"}, "rank 300 at most"),
        (Dattri, {"attributor": "if_datainf", "regularization": 0.0}, "NaN or infinity"),
    ],
)
def test_bad_arguments_are_refused_with_advice(cls, kwargs, message):
    with pytest.raises(ExplainerError, match=message):
        cls(*mlp().given, **kwargs).explain(*mlp().queries)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), RuntimeError),
        (MemoryError(), MemoryError),
        (OSError(28, "No space left on device"), OSError),
        (KeyError("a bug"), KeyError),
        (NotImplementedError("no such layer"), ExplainerError),
    ],
)
def test_only_what_a_library_rejects_is_a_refusal(fault, raised):
    def metric(queries, rows):
        raise fault

    with pytest.raises(raised) as caught:
        CaptumSimilarity(*mlp().given, similarity_metric=metric).explain(*mlp().queries)
    assert type(caught.value) is raised
