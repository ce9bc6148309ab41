"""A board's baselines: the best of each trivial family, as in a comparison's table."""

from dataclasses import replace

from tdahub._progress import notice
from tdahub.benchmarks.core.provenance import described
from tdahub.benchmarks.core.queries import Draw
from tdahub.benchmarks.evaluate import trivial
from tdahub.benchmarks.evaluate.options import Options
from tdahub.benchmarks.explain.attribution import passes_of
from tdahub.errors import ConfigError
from tdahub.leaderboard.review.matrices import explained
from tdahub.leaderboard.review.scoring import Judge, Scores


def families_of(judge: Judge) -> list[trivial.Family]:
    """Return those that can run here. A reviewer need not have the code of a benchmark's model."""
    families = trivial.families(judge.bench)
    blind = [family for family in families if family.name == "query_blind"]
    try:
        if blind:
            judge.bench.model()
    except ConfigError:
        notice(f"{judge.pin.id} gets no query_blind baseline, which needs its author's own code.")
        families.remove(blind[0])
    return families


def score_best(judge: Judge, family: trivial.Family) -> Scores:
    draw = Draw(judge.pin.max_eval_n, judge.pin.eval_seed)
    method = family.best(judge.official, Options(draw)).method
    scores = judge.score(explained(judge.pin, passes_of(judge.bench, method, judge.queries, 0)))
    return replace(scores, arguments=described(method.kwargs) or None)
