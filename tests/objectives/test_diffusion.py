"""The objective diffusion, and users' objectives that run the model themselves."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from tdahub import Benchmark
from tdahub.data.examples import Examples
from tdahub.errors import ConfigError, DataError, ExplainerError
from tdahub.explainers import (
    EKFAC,
    GradDot,
    Influence,
    KernelTRAK,
    RepresenterPoints,
    Similarity,
    Unrolled,
)
from tdahub.explainers.wrappers import CaptumTracInCP
from tdahub.gradients.per_example import Gradients
from tdahub.models.denoisers import signal_and_noise
from tdahub.models.registry import build_model
from tdahub.objectives import Objective
from tdahub.objectives.diffusion import Diffusion
from tdahub.objectives.drawing import row_seeds
from tdahub.objectives.resolving import resolve_objective
from tdahub.training.predict import predict

DRAWS = 6
DIFFUSION = {"name": "diffusion", "args": {"draws": DRAWS}}
IMAGES = torch.rand(10, 1, 4, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1
LABELS = torch.zeros(10, dtype=torch.long)
ROWS = TensorDataset(IMAGES, LABELS)
MODELS = {
    "denoiser": {"in_features": 16, "hidden": [6]},
    "unet2d": {
        "in_channels": 1,
        "out_channels": 1,
        "block_out_channels": [4, 8],
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 4,
        "dropout": 0.1,
    },
}


class Masking(Objective):
    """A denoising autoencoder, whose model also runs on a plain row."""

    draws = 3

    def run(self, model, inputs, targets, seeds, draws):
        streams = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
        kept = torch.stack([torch.rand(draws, inputs[0].numel(), generator=x) for x in streams])
        clean = inputs.flatten(1)[:, None].expand_as(kept)
        return model((clean * (kept > 0.5)).flatten(0, 1)).view_as(kept), clean

    def loss(self, outputs, targets):
        return (outputs - targets).square().mean((1, 2))

    def measure(self, outputs, targets):
        return -(outputs - targets).abs().mean((1, 2))


def denoiser(name="denoiser"):
    return build_model(name, MODELS[name], 0).eval()


def by_autograd(model, objective, function, draws=DRAWS):
    """Return ``[N, P]``, one row at a time."""
    found = []
    for image, seed in zip(IMAGES[:, None], row_seeds(IMAGES)[:, None], strict=True):
        value = function(*objective.run(model, image, LABELS[:1], seed, draws))
        grads = torch.autograd.grad(value.sum(), list(model.parameters()))
        found.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(found)


def neg_error(outputs, noise):
    return -nn.functional.mse_loss(outputs, noise)


def output_norm(outputs, _):
    return outputs.square().mean()


def assert_near(found, expected, tolerance=1e-4):
    assert (found - expected).norm() <= tolerance * expected.norm()


def card(tmp_path, **changes):
    scaled = {"source": "builtin:digits", "transforms": [{"normalize": {"mean": 0.5, "std": 0.5}}]}
    return {
        "id": "small",
        "task": "linear_datamodeling",
        "task_args": {"subsets": 3},
        "model": {"name": "denoiser", "args": {"in_features": 64, "hidden": [16]}},
        "objective": DIFFUSION,
        "training": {"optimizer": "sgd", "lr": 0.1, "epochs": 4, "batch_size": 12},
        "train_dataset": scaled | {"limit": 24},
        "eval_dataset": scaled | {"split": "test", "limit": 10},
        "bench_save_dir": str(tmp_path),
    } | changes


def built(tmp_path, objects=None, **changes):
    Benchmark.train(card(tmp_path, **changes), **(objects or {}))
    return Benchmark.load_pretrained(str(tmp_path / "small"), **(objects or {}))


def test_the_noise_is_normal_and_is_added_as_diffusers_adds_it():
    from diffusers import DDPMScheduler

    calls = []

    def model(noisy, timesteps):
        calls.append((noisy, timesteps))
        return noisy

    images = IMAGES.repeat(100, 1, 1, 1)
    _, noise = Diffusion().run(model, images, LABELS, torch.arange(1000), 1)
    ((noisy, timesteps),) = calls
    assert_near(noisy, DDPMScheduler().add_noise(images, noise[:, 0], timesteps))
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert stats.kstest(timesteps + 0.5, "uniform", (0, 1000)).pvalue > 0.01
    assert (torch.corrcoef(noise.flatten(1).T) - torch.eye(16)).abs().max() < 0.15


def test_a_rows_draws_depend_on_no_batch_order_or_rounding():
    model, objective, some = denoiser(), Diffusion(draws=DRAWS), torch.tensor([7, 2, 3])
    whole = predict(model, Examples(IMAGES, LABELS), objective)
    assert_near(predict(model, Examples(IMAGES[some] + 1e-7, LABELS[some]), objective), whole[some])
    assert len(row_seeds(IMAGES).unique()) == len(IMAGES)


def test_each_step_of_training_has_a_new_draw():
    model = denoiser().train()
    first, second = (Diffusion().forward(model, IMAGES, LABELS) for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize("name", MODELS)
def test_gradients_equal_autograds_on_the_same_draws(name):
    model = denoiser(name)
    gradients = Gradients(model, ROWS, objective=DIFFUSION, measurement="output_norm", batch_size=4)
    for chunks, function in (
        (gradients.training(), neg_error),
        (gradients.queries(IMAGES, LABELS), output_norm),
    ):
        parts = gradients.by_parameter(torch.cat([batch.dense() for _, batch in chunks]))
        found = torch.cat([parts[key].flatten(1) for key, _ in model.named_parameters()], 1)
        assert_near(found, by_autograd(model, Diffusion(), function))


@pytest.mark.parametrize(
    ("features", "function"), [(None, neg_error), ("output_norm", output_norm)]
)
def test_trak_and_d_trak_are_ridge_regressions_on_their_gradients(features, function):
    model = denoiser()
    gradients = by_autograd(model, Diffusion(), function, draws=4).double()
    kernel = gradients @ gradients.T
    expected = kernel @ (kernel + kernel.diag().mean() * torch.eye(10)).inverse()
    method = KernelTRAK(model, ROWS, objective="diffusion", draws=4, features=features)
    assert_near(method.explain(IMAGES, LABELS), expected)
    assert_near(method.self_influence(), expected.diag())


@pytest.mark.parametrize("solver", ["exact", "cg"])
def test_influence_inverts_the_gauss_newton_matrix_of_all_draws(solver):
    model, weights = denoiser(), dict(denoiser().named_parameters())

    def outputs(weights):
        def call(*given):
            return torch.func.functional_call(model, weights, given)

        return Diffusion().run(call, IMAGES, LABELS, row_seeds(IMAGES), 2)[0].flatten()

    jacobian = torch.cat([x.flatten(1) for x in torch.func.jacrev(outputs)(weights).values()], 1)
    curvature = jacobian.T @ jacobian * 2 / (2 * 16)
    damped = curvature + curvature.diag().mean() * torch.eye(len(curvature))
    gradients = by_autograd(model, Diffusion(), neg_error, draws=2)
    method = Influence(model, ROWS, objective="diffusion", draws=2, solver=solver)
    assert_near(method.explain(IMAGES, LABELS), gradients @ damped.inverse() @ gradients.T, 2e-3)


def test_the_sampled_curvature_is_near_the_exact_one():
    sampled, exact = (
        EKFAC(denoiser(), ROWS, objective=DIFFUSION, curvature=kind, damping=10).self_influence()
        for kind in ("sampled", "exact")
    )
    assert_near(sampled, exact, 0.2)


def test_unrolling_predicts_a_fixed_run_without_one_row(tmp_path):
    bench = built(tmp_path, task="leave_one_out", task_args={"rows": 8})
    assert bench.sanity_check()["replay_gap"] < 1e-5
    assert bench.evaluate(Unrolled)["score"] > 0.95


def test_generated_queries_are_stored_and_removal_lowers_their_measurement(tmp_path):
    task_args = {"k": 4, "run": "fixed", "generated": True}
    bench = built(tmp_path, task="counterfactual_removal", task_args=task_args)
    queries, held_out = bench.queries(), built(tmp_path / "held_out").queries()
    assert queries.inputs.shape == held_out.inputs.shape
    assert (queries.inputs - held_out.inputs).flatten(1).norm(dim=1).min() > 1
    assert queries.labels.unique().tolist() == [-1]
    assert bench.evaluate(Unrolled, max_eval_n=3)["score"] > 0


def test_the_ideal_denoiser_of_two_images_generates_both():
    def ideal(noisy, timesteps):
        signal, noise = signal_and_noise(timesteps, noisy)
        noises = (noisy - signal * IMAGES[:2, None]) / noise
        shares = (-noises.square().sum((2, 3, 4), keepdim=True) / 2).softmax(0)
        return (shares * noises).sum(0)

    images = Diffusion().generate(ideal, IMAGES, torch.arange(12))
    gaps, nearest = (images[:, None] - IMAGES[:2]).flatten(2).norm(dim=2).min(1)
    assert gaps.max() < 1e-3
    assert set(nearest.tolist()) == {0, 1}


def test_a_unet_trains_on_a_folder_without_classes(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for row, image in enumerate(IMAGES):
        Image.fromarray(np.uint8(127 * (image[0].numpy() + 1))).save(folder / f"{row}.png")
    bench = built(
        tmp_path,
        task="top_k_cardinality",
        task_args={},
        model={"name": "unet2d", "args": MODELS["unet2d"]},
        training={"epochs": 1},
        train_dataset={"source": str(folder), "part": {"stop": 0.6}},
        eval_dataset={"source": str(folder), "part": {"start": 0.6}},
    )
    assert 0 < bench.evaluate(KernelTRAK, {"features": "output_norm"})["score"] <= 1


def test_classes_keeps_the_rows_of_those_labels(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "a,b,label\n" + "".join(f"{row % 7},{row % 5},{row % 3}\n" for row in range(60))
    )
    rows = {"source": str(path), "classes": [0, 2], "standardize": False, "limit": 4}
    small = {
        "task": "top_k_cardinality",
        "task_args": {},
        "model": {"name": "denoiser", "args": {"in_features": 2, "hidden": []}},
        "training": {"epochs": 1},
        "eval_dataset": rows | {"offset": 4},
    }
    bench = built(tmp_path, train_dataset=rows, **small)
    assert [row[0].item() for row, _ in bench.train_dataset] == [0, 2, 3, 5]
    small["eval_dataset"] |= {"classes": [7]}
    with pytest.raises(DataError, match="has the label '7'"):
        built(tmp_path / "absent", train_dataset=rows | {"classes": [7]}, **small)


def test_a_users_run_is_differentiated():
    model, objective = build_model("linear", {"in_features": 16, "num_outputs": 16}, 0), Masking()
    queries, losses = (
        by_autograd(model, objective, f, 3) for f in (objective.measure, objective.loss)
    )
    found = GradDot(model, ROWS, objective=objective).explain(IMAGES, LABELS)
    assert_near(found, -queries @ losses.T)
    with pytest.raises(ExplainerError, match="runs the model itself"):
        CaptumTracInCP(model, ROWS, objective=objective).explain(IMAGES, LABELS)


def test_a_users_run_trains_every_model(tmp_path):
    model = {"name": "linear", "args": {"in_features": 64, "num_outputs": 64}}
    task_args = {"subsets": 8, "alpha": 0.9, "run": "fixed"}
    bench = built(tmp_path, {"objective": Masking()}, model=model, task_args=task_args)
    assert bench.sanity_check()["replay_gap"] < 1e-5
    assert bench.evaluate(Unrolled)["score"] > 0.8


def test_another_method_that_is_called_run_is_left_alone():
    class Older(Masking):
        def run(self, experiment):
            raise AssertionError

    outputs = resolve_objective(Older()).forward(nn.Flatten(), IMAGES, LABELS)
    assert outputs.equal(IMAGES.flatten(1))


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        (Similarity, {}, "A denoiser needs"),
        (GradDot, {}, "objective='diffusion'"),
        (CaptumTracInCP, {"objective": "diffusion"}, "own gradient methods"),
        (RepresenterPoints, {"objective": "diffusion"}, "does not apply to diffusion"),
        (Influence, {"objective": "diffusion"}, "1,600 outputs"),
        (GradDot, {"objective": "diffusion", "temperature": 3}, "temperature divides logits"),
        (GradDot, {"objective": "diffusion", "loss_fn": nn.L1Loss()}, "no loss_fn"),
        (GradDot, {"objective": "diffusion", "draws": 0}, "draws"),
        (GradDot, {"objective": "regression", "draws": 5}, "draws is for"),
        (KernelTRAK, {"objective": "diffusion", "features": "norm"}, "output_norm"),
        (
            KernelTRAK,
            {"objective": "diffusion", "features": "output_norm", "measurement": "output_norm"},
            "Leave it out",
        ),
    ],
)
def test_a_method_that_cannot_be_right_is_refused(method, arguments, cause):
    with pytest.raises(ExplainerError, match=cause):
        method(denoiser(), ROWS, **arguments).explain(IMAGES, LABELS)


LINEAR = {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": "mislabeling_detection", "task_args": {}}, "a classifier"),
        ({"objective": None}, "needs `objective: diffusion`"),
        ({"model": LINEAR}, r"model\(noisy, timesteps\)"),
        ({"model": LINEAR, "objective": None, "task_args": {"generated": True}}, "generated needs"),
        (
            {
                "task": "data_selection",
                "task_args": {"keep": 0.5, "label_noise": 0.2},
                "eval_dataset": {"source": "builtin:digits", "split": "test"},
            },
            "never reads",
        ),
    ],
)
def test_a_card_that_cannot_be_right_is_refused(tmp_path, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        Benchmark.train(card(tmp_path, **changes))
