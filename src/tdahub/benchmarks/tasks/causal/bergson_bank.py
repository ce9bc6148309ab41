"""The folder in which bergson retrained on subsets, and measured its queries."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tdahub.config.documents import LARGE_JSON_BYTES, read_json, read_yaml


def read_bank(folder: Path, queries: int) -> tuple[list[list[int]], Tensor]:
    """Return the rows that each model left out, and ``[M, queries]`` negative mean losses."""
    if not (folder / "subsets.json").exists():
        raise ValueError(
            "it has no subsets.json. bergson writes one with save_models. If this run used the "
            "subsets of another, copy that file here"
        )
    left_out = read_json(folder / "subsets.json", max_bytes=LARGE_JSON_BYTES)
    try:
        (settings,) = read_yaml(folder / "config.yaml")["steps"][0].values()
        if settings["subset_weight"] or settings["data"]["chunk_length"]:
            raise ValueError("with subset_weight or chunk_length, it did not leave out whole rows")
        outcomes = np.full((len(left_out), queries), np.nan)
        # Where processes shared the subsets, each wrote two files of its own.
        for path in sorted(folder.glob("validation*.csv")):
            summary = path.with_name(path.name.replace("validation", "summary"))
            if not summary.exists():
                raise ValueError(f"bergson has not finished: {summary.name} is missing")
            falls, baselines = _table(path), _table(summary)["baseline_loss"]
            if "query" not in (falls.dtype.names or ()) or len(baselines) != queries:
                raise ValueError(
                    f"it must measure each of the {queries:,} rows of eval_dataset and any "
                    f"tune_dataset, with query.aggregation none, but has {len(baselines):,}"
                )
            subset, query = falls["subset"].astype(int), falls["query"].astype(int)
            outcomes[subset, query] = falls["diff"] - baselines[query]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its files are damaged, or of an unknown version ({error!r})") from None
    if not (finite := np.isfinite(outcomes).all(1)).all():
        raise ValueError(f"bergson has not finished subset {finite.argmin()}, or that diverged")
    return left_out, torch.from_numpy(outcomes)


def _table(path: Path) -> np.ndarray:
    return np.genfromtxt(path, delimiter=",", names=True, ndmin=1)
