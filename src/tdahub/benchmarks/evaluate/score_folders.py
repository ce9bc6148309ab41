"""The folders in which bergson and kronfluence keep their scores."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from tdahub.config.documents import LARGE_JSON_BYTES, read_json, read_yaml


def read_score_folder(folder: Path) -> tuple[Tensor, bool | None]:
    """Return the scores, by query and row, and whether to negate them, if the folder says."""
    folder = folder.resolve()
    if (folder / "scores").is_dir():  # the run folder of one of bergson's pipelines
        folder /= "scores"
    try:
        if (folder / "score_arguments.json").exists():
            return _kronfluence(folder)
        if (folder / "scores.bin").exists():
            return _bergson(folder), _bergson_negates(folder)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"its files are damaged, or of an unknown version ({error!r})") from None
    raise ValueError(
        "it has neither bergson's scores.bin nor kronfluence's score_arguments.json. Name the "
        "folder of one finished run"
    )


def _kronfluence(folder: Path) -> tuple[Tensor, bool | None]:
    arguments = read_json(folder / "score_arguments.json")
    for key in ("compute_per_token_scores", "aggregate_query_gradients"):
        if arguments[key]:
            raise ValueError(f"it was made with {key}, so it has no score for each query and row")
    rows = read_json(folder / "train_dataset_metadata.json", max_bytes=LARGE_JSON_BYTES)["indices"]
    if rows is not None and rows != list(range(len(rows))):
        raise ValueError("it was made with train_indices. Score all training rows, in their order")
    files = (folder / f"{kind}_scores.safetensors" for kind in ("pairwise", "self"))
    if not (path := next((path for path in files if path.exists()), None)):
        raise ValueError("kronfluence has not finished, or has not aggregated its partitions")
    scores, *other_modules = load_file(path).values()
    # Only the user's Task knows whether it measures a loss, unless that had no part in the scores.
    measures = scores.ndim > 1 or arguments["use_measurement_for_self_influence"]
    return sum((part.float() for part in other_modules), scores), None if measures else False


def _bergson(folder: Path) -> Tensor:
    """Each training row has a record, in which a flag follows the score of each query."""
    info = read_json(folder / "info.json")
    if info["attribute_tokens"] or (folder / "candidates.npy").exists():
        raise ValueError("it has no score for each row. Run without attribute_tokens or candidates")
    record, rows, queries = info["dtype"], info["num_rows"], info["num_scores"]
    dtype = getattr(torch, record["formats"][0])
    size, step = dtype.itemsize, 2 * dtype.itemsize
    if record["offsets"] != list(range(0, step * queries, size)):
        raise ValueError("its info.json gives a layout that bergson 2.5 does not write")
    content = np.memmap(folder / "scores.bin", np.uint8, "c")
    if len(content) != rows * record["itemsize"]:
        raise ValueError(f"scores.bin is damaged: it does not hold the {rows:,} rows of info.json")
    records = content.reshape(rows, -1)[:, : step * queries]
    if not (written := records[:, size::step].all(1)).all():
        raise ValueError(f"bergson has not finished: training row {written.argmin()} lacks a score")
    if "trak" in _pipeline(folder) and not (folder / "trak_weights.npy").exists():
        raise ValueError("bergson has not finished: TRAK's weights are still to be applied")
    return torch.from_numpy(records).view(dtype)[:, ::2].T


def _bergson_negates(folder: Path) -> bool | None:
    if scoring := _steps(folder).get("score"):
        return not scoring["score_cfg"]["higher_is_better"]
    # MAGIC leaves its settings one folder up, and scores the rise in a query's loss.
    return True if "magic" in _pipeline(folder) else None


def _pipeline(folder: Path) -> dict[str, Any]:
    return _steps(folder.parent) if folder.name == "scores" else {}


def _steps(folder: Path) -> dict[str, Any]:
    """Return the settings of each bergson command that is recorded in `folder`."""
    path = folder / "config.yaml"
    steps = read_yaml(path).get("steps", []) if path.exists() else []
    return {command: settings for step in steps for command, settings in step.items()}
