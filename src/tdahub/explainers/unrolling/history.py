"""A run's steps from the last to the first, with few of them in memory."""

import math
from collections.abc import Iterator
from itertools import count, islice

import torch

from tdahub.training.fixed_run import Batch, FixedRun, State
from tdahub.training.repeatable import repeatable


def backwards(run: FixedRun, slots: int) -> Iterator[tuple[State, Batch]]:
    """Yield the state before each step, and its batch. At most `slots` pairs are kept, two or more.

    If not all fit, the others are replayed from those kept, which are spaced as in Griewank's
    binomial checkpointing: 50 slots reverse 20,000 steps and take none more than three times.
    """
    ones = torch.ones(len(run.data), device=run.device)
    kept, end = [(run.start(), next(run.batches()))], run.steps
    while kept:
        state, batch = kept[-1]
        following = run.batches(batch)
        with repeatable(run.device):
            while (left := end - state.steps) > 1:
                for after in islice(following, _stride(left, slots - len(kept))):
                    state, batch = run.step(state, batch, ones), after
                kept.append((state, batch))
        yield kept.pop()
        end -= 1


def _stride(steps: int, free: int) -> int:
    """Return how far to go before the next state is kept, with `free` slots for `steps` steps."""
    repeats = next(r for r in count(1) if math.comb(free + r, r) >= steps)
    return max(1, steps - math.comb(free - 1 + repeats, repeats))
