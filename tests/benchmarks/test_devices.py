"""Building and explaining on a GPU: a real one if there is one, and always a pretended one."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from tdahub import Benchmark, explainers
from tests.pretended_gpu import pretended_gpu
from tests.tiny_models import reviews, tiny_gpt2

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
NO_METHODS = {"Explainer", "Gradients", "GradientBatch", "GradientOptions"}
ON_TENSORS = sorted({*explainers.__all__} - NO_METHODS - {"BM25", "Embedding", "LeaveOneOut"})
ON_TEXT = ["BM25", "Similarity", "GradDot", "EKFAC", "DataInf", "KernelTRAK", "Unrolled", "SOURCE"]
SGD = {"optimizer": "sgd", "lr": 0.05, "epochs": 2, "batch_size": 20}
DIGITS = {"source": "builtin:digits", "split": "train", "limit": 40}


class TwoInputs(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)

    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


def digits(_):
    args = {"in_features": 64, "hidden": [8], "num_outputs": 10, "activation": "gelu"}
    card = {
        "task": "leave_one_out",
        "task_args": {"rows": 4},
        "model": {"name": "mlp", "args": args},
    }
    return card | {"train_dataset": DIGITS, "eval_dataset": DIGITS | {"split": "test"}}, {}


def lenet(_):
    resized = DIGITS | {"transforms": [{"resize": 28}]}
    card = {"task": "linear_datamodeling", "task_args": {"subsets": 4}, "model": {"name": "lenet"}}
    return card | {"train_dataset": resized, "eval_dataset": resized | {"split": "test"}}, {}


def dicts(_):
    values = torch.randn(60, 5, generator=torch.Generator().manual_seed(0))
    rows = [({"left": x[:2], "right": x[2:]}, int(x[0] > 0)) for x in values]
    objects = {"model": TwoInputs, "train_dataset": rows[:40], "eval_dataset": rows[40:]}
    return {"task": "leave_one_out", "task_args": {"rows": 4}}, objects


def text(folder):
    args = {
        "pretrained": tiny_gpt2(folder / "gpt2"),
        "head": "causal_lm",
        "freeze": 1,
        "dropout": 0,
    }
    rows = [(review[:7], review[7:].strip()) for review, _ in reviews(20)]
    card = {"task": "leave_one_out", "task_args": {"rows": 4}}
    card["model"] = {"name": "transformers", "args": args}
    return card, {"train_dataset": rows[:10], "eval_dataset": rows[10:]}


PROBLEMS = {problem.__name__: problem for problem in (digits, lenet, dicts, text)}


@pytest.fixture(scope="module", params=["pretended", pytest.param("cuda", marks=needs_cuda)])
def gpu(request):
    """What gives the context in which ``"cuda"`` exists."""
    return pretended_gpu if request.param == "pretended" else nullcontext


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(problem, device, **training):
        folder = tmp_path_factory.mktemp(problem)
        card, objects = PROBLEMS[problem](folder)
        card |= {"id": problem, "training": SGD | training, "bench_save_dir": folder / "out"}
        if "dropout" in training:
            card["model"]["args"]["dropout"] = card["training"].pop("dropout")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TDAHUB_HOME", str(folder / "home"))  # so that no model is cached
            return Benchmark.train(card, device=device, workers=1, **objects)

    return build


@pytest.fixture(scope="module")
def on_both(gpu, build):
    """``on_both(problem, work)`` gives what `work` makes of its build on the GPU and the CPU."""
    built = {}

    def on_both(problem, work):
        found = []
        for device, context in (("cuda", gpu), ("cpu", nullcontext)):
            with context():
                if (problem, device) not in built:
                    built[problem, device] = build(problem, device)
                found.append(work(built[problem, device]).cpu())
        return found

    return on_both


def assert_close(on_gpu, on_cpu):
    assert (on_gpu - on_cpu).norm() <= 0.01 * on_cpu.norm() > 0


def attributions(bench, name):
    blocks = []

    class Recorded(getattr(explainers, name)):
        def explain(self, test_data, targets):
            blocks.append(super().explain(test_data, targets))
            return blocks[-1]

    bench.evaluate(Recorded, max_eval_n=3)
    return torch.cat(blocks)


def test_the_pretended_gpu_refuses_what_a_real_one_does():
    with pretended_gpu():
        there, here = nn.Linear(2, 2).to("cuda").weight, torch.ones(2, 2)
        (gradient,) = torch.autograd.grad((there * torch.tensor(2.0))[torch.arange(1)].sum(), there)
        assert (gradient.T.device.type, gradient.cpu().device.type) == ("cuda", "cpu")
        for mixing in (lambda: gradient @ here, lambda: here[there[0].long()]):
            with pytest.raises(RuntimeError, match="on the GPU and on the CPU"):
                mixing()


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_build_on_a_gpu_has_the_truth_of_the_cpu(on_both, problem):
    assert_close(*on_both(problem, lambda bench: bench.ground_truth(bench.queries()).outcomes))


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        *(("digits", name) for name in ON_TENSORS),
        *(("text", name) for name in ON_TEXT),
        *(("lenet", name) for name in ("GradDot", "EKFAC")),
        *(("dicts", name) for name in ("GradDot", "Unrolled")),
    ],
)
def test_a_native_explainer_gives_the_same_on_a_gpu(on_both, problem, name):
    assert_close(*on_both(problem, lambda bench: attributions(bench, name)))


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("problem", ["digits", "text"])
def test_a_cuda_build_with_dropout_repeats_itself_and_is_replayed(build, problem, precision):
    state = torch.cuda.get_rng_state()
    first, second = (build(problem, "cuda", precision=precision, dropout=0.2) for _ in range(2))
    assert first.fingerprint == second.fingerprint
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert first.sanity_check()["replay_gap"] < (1e-3 if precision == "float32" else 0.1)


def test_the_script_that_checks_a_gpu_times_every_row(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_gpu"))["main"]
    assert main(["--device", "cpu", "--tiny"]) == 0
    table = [line for line in capsys.readouterr().out.splitlines() if "float" in line]
    assert len(table) == 2 * 2 * 4  # models, precisions, and training with three methods
