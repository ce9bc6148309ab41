"""Results with every kind of content, under names that a test chooses."""

from dataclasses import dataclass, replace

import numpy as np

from tdahub.metrics.intervals import mean_interval
from tdahub.metrics.outputs import Output
from tdahub.results.gallery import Example, Strip
from tdahub.results.result import BenchmarkResult
from tdahub.results.standings import Standings
from tdahub.results.verdict import Verdict

WOBBLE = np.tile([-0.25, 0.25], 100)


def result(values, interval=None, *, metric="lds", more=None, **fields):
    """A result with these values by query, and with `more` keys that are one number."""
    values = np.array(values, dtype=float)
    score = Output(metric, True, values, True, interval=interval or mean_interval(values))
    others = {key: Output(key, True, np.array([x]), False) for key, x in (more or {}).items()}
    ids = list(range(len(values)))
    defaults = {
        "bench_id": "digits", "task": "task", "label": "class", "summary": "Hits.", "ranked": True,
        "fingerprint": "ab" * 32, "repo_id": None, "commit": None, "split": "test", "seconds": 1,
        "max_eval_n": None, "eval_seed": 0, "query_ids": ids, "labels": ids, "targets": ids,
        "explainer": "mine.Mine",
    }  # fmt: skip
    return BenchmarkResult(outputs={"score": score, **others}, **defaults | fields)


def standings(text="tracin", **fields):
    """Four methods; `text` is a name, a metric's key and a refusal's reason."""
    results = {
        "grad_dot": result([0.91234] * 200, (0.8649, 0.9451), seconds=2.5, **fields),
        text: result(0.9 + WOBBLE, (0.85, 0.93), more={text: 12345.6}, seconds=0.4, **fields),
        "random": result([-0.002] * 200, (-0.021, 0.013), seconds=0.01, **fields),
    }
    return Standings([results], {"ekfac": f"no layer in {text}"}, ["random"])


@dataclass
class Drawn:
    """A sample that has every kind of picture."""

    text: str

    @property
    def description(self):
        return f"A box on {self.text}."

    def detection(self):
        shares = np.linspace(0, 1, 20)
        return shares, shares**0.2, 0.1

    def scatter(self):
        return *np.random.default_rng(0).normal(size=(2, 50)), ("x", "y")

    def strips(self):
        image = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
        top = [
            Example(image, 7, "3", 1.5, planted=True, hit=True),
            Example(self.text, 8, self.text, 0.5, hit=False),
        ]
        bottom = [Example(np.stack([image] * 3, -1), 9, "1", -2.0)]
        return [Strip(Example(image, 0, "3"), top, bottom, tied=True, relevant=1)]


def with_pictures(text="tracin", **fields):
    audit = Verdict(
        format_version=2, passed=False, reasons=[text], figures={}, scores={}, fingerprint=""
    )
    found = standings(text, bench_id=text, label=text, summary=text, audit=audit, **fields)
    (results,) = found.results
    drawn = {name: replace(results[name], _sample=Drawn(text)) for name in (text, "random")}
    return replace(found, results=[results | drawn])
