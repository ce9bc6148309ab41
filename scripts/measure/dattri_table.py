"""Print LDS on the two dattri cards: tdahub's explainers, dattri's own, and its published chart.

Arguments are the defaults, but for those that a cell names, which are chosen on the tune split.
Needs the ``dattri`` extra.
"""

import argparse
from typing import Any

from tdahub import Benchmark
from tdahub.errors import ExplainerError
from tdahub.explainers import EKFAC, GradCos, GradDot, Influence, KernelTRAK, TracIn
from tdahub.explainers.wrappers import Dattri

CARDS = {"lr": "dattri_mnist_lr", "mlp": "dattri_mnist_mlp"}
# Read off assets/images/benchmark-result-mnist.png in dattri's repository.
PUBLISHED = {
    "GradDot": {"lr": 0.33, "mlp": 0.10},
    "GradCos": {"lr": 0.19, "mlp": 0.12},
    "TracIn": {"lr": 0.33, "mlp": 0.15},
    "Influence functions": {"lr": 0.80, "mlp": 0.26},
    "TRAK, 1 model": {"lr": 0.42, "mlp": 0.11},
    "TRAK, 10 models": {"lr": 0.64, "mlp": 0.33},
    "TRAK, 50 models": {"lr": 0.68, "mlp": 0.45},
}
DAMPING = {"damping": [3.0, 10.0]}
REGULARIZATION = {"regularization": [0.1, 0.01]}
TEMPERATURE = {"temperature": [1.0, 2.5]}

# An explainer's class, its fixed arguments, and those to choose.
Run = tuple[type, dict[str, Any], dict[str, list[float]]]


def methods(bench: Benchmark, model: str) -> dict[str, tuple[Run, Run | None]]:
    """Return each row's run of tdahub's explainer and of dattri's."""
    ensemble = sorted((bench.path / "ensemble").iterdir())
    solver = {"attributor": "if_explicit"} if model == "lr" else {"attributor": "if_cg"}
    rows: dict[str, tuple[Run, Run | None]] = {
        "GradDot": ((GradDot, {}, {}), (Dattri, {"attributor": "grad_dot"}, {})),
        "GradCos": ((GradCos, {}, {}), (Dattri, {"attributor": "grad_cos"}, {})),
        "TracIn": ((TracIn, {}, {}), (Dattri, {"attributor": "tracin"}, {})),
        "Influence functions": ((Influence, {}, DAMPING), (Dattri, solver, REGULARIZATION)),
        "EK-FAC": ((EKFAC, {}, TEMPERATURE), None),
        "KernelTRAK, main model": ((KernelTRAK, {"ensemble": None}, TEMPERATURE), None),
    }
    for size in (1, 10, 50):
        members = {"ensemble": ensemble[:size]}
        rows[f"TRAK, {size} model{'s' * (size > 1)}"] = (
            (KernelTRAK, members, {}),
            (Dattri, members | {"attributor": "trak"}, {}),
        )
    return rows


def cell(bench: Benchmark, run: Run | None, memory_gb: float) -> str:
    if run is None:
        return ""
    explainer, kwargs, grid = run
    kwargs = kwargs | {"memory_gb": memory_gb}
    try:
        result = bench.tune(explainer, grid, kwargs) if grid else bench.evaluate(explainer, kwargs)
    except ExplainerError as error:
        return f"refused: {error}"
    low, high = result.ci["score"] or (0, 0)
    text = f"{result['score']:.3f} [{low:.3f}, {high:.3f}]"
    for name in grid:
        best = max(result.trials, key=lambda trial: trial.get("score", -1))
        text += f", {name} {best['expl_kwargs'][name]}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(CARDS), action="append")
    parser.add_argument("--row", action="append", help="only the rows whose names start so")
    parser.add_argument("--without-dattri", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory-gb", type=float, default=8.0)
    options = parser.parse_args()
    for model in options.model or CARDS:
        bench = Benchmark.load_pretrained(CARDS[model], device=options.device)
        print(f"\n| {CARDS[model]} | tdahub | dattri, run here | published |\n|---|---|---|---|")
        for name, (ours, theirs) in methods(bench, model).items():
            if name.startswith(tuple(options.row or [""])):
                runs = (ours, None if options.without_dattri else theirs)
                cells = [cell(bench, run, options.memory_gb) for run in runs]
                published = f"{PUBLISHED[name][model]:.2f}" if name in PUBLISHED else ""
                print(f"| {name} | {' | '.join(cells)} | {published} |", flush=True)


if __name__ == "__main__":
    main()
