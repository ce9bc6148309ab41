"""Every query's score under every prompt, each kept on disk as soon as it is known."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from tdahub._progress import notice, progress
from tdahub.benchmarks.tasks.in_context.evaluator import disagreement, spread
from tdahub.errors import ConfigError
from tdahub.evaluators.base import Case, ModelEvaluator, announce, scores
from tdahub.evaluators.in_context import Prompts

# The build deletes files of this name once the bundle is in its place.
_JOURNAL = ".outcomes.part"
_SLACK = 0.02  # of the standard deviation of the finished scores


def all_scores(
    evaluator: ModelEvaluator, prompts: Prompts, folder: Path, check: Callable[[Tensor], object]
) -> Tensor:
    """Return ``[M, Q]``, going on from an earlier attempt in `folder`. `check` sees each row."""
    table = _journalled(folder / _JOURNAL, prompts.shape)
    if len(done := (~table.isnan()).nonzero()):
        places = done[spread(len(done))]
        cases = [prompts.case(*place) for place in places.tolist()]
        slack = _SLACK * table[*done.T].std(correction=0)
        if fault := disagreement(evaluator, cases, table[*places.T], slack):
            raise ConfigError(
                f"This build was begun with another evaluator: {fault}. Give that one to go on, "
                f"or delete {folder} to start again."
            )
        notice(f"Resuming with {len(done):,} of {table.numel():,} outcomes")

    def remaining() -> Iterator[tuple[int, list[int], list[Case]]]:
        for row, values in enumerate(table):
            queries = values.isnan().nonzero()[:, 0].tolist()
            yield row, queries, prompts.cases(row, queries)

    announce(evaluator, (case for _, _, cases in remaining() for case in cases))
    with (
        (folder / _JOURNAL).open("a", buffering=1) as journal,
        progress("Prompting", table.numel() - len(done)) as advance,
    ):
        journal.write("\n")  # An earlier attempt may have stopped within a line.
        for row, queries, cases in remaining():
            for query, score in zip(queries, scores(evaluator, cases), strict=True):
                journal.write(json.dumps([row, query, score]) + "\n")
                table[row, query] = score
                advance(1)
            check(table[row])
    return table


def _journalled(path: Path, shape: tuple[int, int]) -> Tensor:
    """Return the scores in a journal, and NaN for the rest."""
    table = torch.full(shape, torch.nan, dtype=torch.float64)
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError, IndexError):
                row, query, score = json.loads(line)
                table[row, query] = score
    return table
