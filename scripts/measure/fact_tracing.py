"""Print the tables of the fact tracing benchmarks, and what each step costs on one thread."""

import argparse
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tdahub import Benchmark, BenchmarkResult
from tdahub.benchmarks.benchmark import loaded_of
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.explain.attribution import passes_of
from tdahub.benchmarks.tasks.tail_patch import Steps
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.facts import RELATIONS
from tdahub.data.tokenizing import tokenize
from tdahub.explainers import GradCos
from tdahub.explainers.construct import keywords
from tdahub.explainers.registry import resolve_explainer
from tdahub.metrics import compute_metrics
from tdahub.metrics.truth import RelevanceTruth, require

EXPLAINERS = ("random", "bm25", "grad_dot", "grad_cos", "ekfac")


@contextmanager
def row(name: str) -> Iterator[list[str]]:
    """Print the cells that the block adds, and the CPU seconds that it takes."""
    cells, start = [name], time.process_time()
    yield cells
    print(f"| {' | '.join(cells)} | {time.process_time() - start:.0f} |", flush=True)


def cell(result: BenchmarkResult, key: str = "score") -> str:
    interval = result.ci[key]
    return f"{result[key]:.4f}" + (" [{:.4f}, {:.4f}]".format(*interval) if interval else "")


def load(name: str) -> Benchmark:
    with row(f"building or loading {name}"):
        return Benchmark.load_pretrained(name)


def evidence(bench: Benchmark, queries: Queries) -> Tensor:
    return require(RelevanceTruth, bench.ground_truth(queries), "evidence").relevant


def explain(bench: Benchmark, name: str) -> Tensor:
    """Print one explainer's MRR and recall, and return its attributions."""
    cls = resolve_explainer(name)
    method = Method(cls, {"memory_gb": 4} if "memory_gb" in keywords(cls)[0] else None)
    with row(name) as cells:
        (attribution,) = passes_of(loaded_of(bench), method, bench.queries(), seed=0)
        attributions = torch.cat(list(attribution.blocks()))
        result = bench.score(attributions, metrics="top_k_recall")
        cells += [cell(result), cell(result, "top_k_recall")]
    return attributions


def patch(bench: Benchmark, name: str, attributions: Tensor) -> None:
    with row(name) as cells:
        cells.append(cell(bench.score(attributions, len(attributions))))


def try_step_sizes(bench: Benchmark, sizes: list[float]) -> None:
    """Step on each tune query's first evidence row. No explainer has a part in this."""
    queries = bench.queries(split="tune")
    pool, rows = bench.eval_dataset.subset(queries.ids), evidence(bench, queries).byte().argmax(1)
    print("| step size | mean rise | rises above 0 | CPU s |")
    for size in sizes:
        with row(f"{size:g}") as cells:
            steps = Steps(bench.model, bench.train_dataset, pool, size)
            rises = steps.rises(torch.arange(len(rows)), rows)
            cells += [f"{rises.mean():.4f}", f"{int((rises > 0).sum())} of {len(rises)}"]


def try_answers_alone(bench: Benchmark) -> None:
    """Rank the planted rows for the tune queries by the gradient of each row's answer alone."""
    queries, train = bench.queries(split="tune"), bench.train_dataset
    assert isinstance(train, TextExamples)
    texts, planted = train.texts, bench.train_dataset.transform_indices
    answer = re.compile(rf" ({'|'.join(a for r in RELATIONS for a in r.answers)}) [.,]")
    pairs = [answer.split(texts[index][1])[:2] for index in planted]
    table = Table.of_texts(pairs, torch.zeros(len(pairs), dtype=torch.long))
    rows = tokenize(table, bench.tokenizer, generation=True, where="facts")
    with row("grad_cos of the answers alone") as cells:
        explainer = GradCos(bench.model, rows, measurement="log_prob", memory_gb=4)
        attributions = explainer.explain(queries.inputs, queries.targets)
        truth = RelevanceTruth(evidence(bench, queries)[:, planted])
        scores = compute_metrics("mrr", attributions, truth, metrics="top_k_recall")
        cells += [f"{score:.4f}" for score in scores.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("explainers", nargs="*", default=EXPLAINERS)
    parser.add_argument("--patched", type=int, help="tail-patch only the first so many queries")
    parser.add_argument("--step-sizes", nargs="+", type=float, help="try these on the tune split")
    parser.add_argument("--answers-alone", action="store_true", help="a check on the tune split")
    args = parser.parse_args()
    torch.set_num_threads(1)
    bench = load("wikitext_mrr")
    if args.step_sizes:
        try_step_sizes(bench, args.step_sizes)
        return
    if args.answers_alone:
        try_answers_alone(bench)
        return
    print("| explainer | MRR | recall at 3 | CPU s |")
    matrices = {name: explain(bench, name) for name in args.explainers}
    matrices["the evidence"] = evidence(bench, bench.queries())
    bench = load("wikitext_tail_patch")
    print("| explainer | tail-patch | CPU s |")
    for name, attributions in matrices.items():
        patch(bench, name, attributions[: args.patched])


if __name__ == "__main__":
    main()
