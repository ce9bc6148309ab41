"""Let bergson write the folders in tests/fixtures/bergson, on a tiny Llama and a few reviews.

    PYTHON -m scripts.bergson_fixtures FOLDER

PYTHON is that of a virtual environment which has bergson. The fixtures are from bergson 2.5.1.
There are as many queries as training rows, so that no shape can show a transposition.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from bergson.cli.commands import Build, Magic, Score, Validate
from transformers import AutoTokenizer

from tests.tiny_models import reviews, tiny_llama

ROWS = 12
MODEL = "magic/retrained/base"
TRAINING = {
    "model": "initial",
    "data": {"dataset": "train.jsonl"},
    "query": {"dataset": "queries.jsonl", "aggregation": "none"},
    "batch_size": 4,
    "num_epochs": 4,
    "optimizer": "sgd",
    "lr_schedule": {"lr": 0.02},
    "precision": "fp32",
}
SUBSETS = {"kind": "lds", "count": 8, "fraction": 0.25}
SCORE_FOLDER = ("info.json", "scores.bin", "config.yaml")
KEPT = [
    "*.jsonl",
    f"{MODEL}/*",
    *(
        f"{folder}/{name}"
        for folder in ("dot", "dot_bf16", "magic/scores")
        for name in SCORE_FOLDER
    ),
    "magic/config.yaml",
    "magic/subsets.json",
    "*/validation*.csv",
    "*/summary*.csv",
    "sliced/config.yaml",
    "sliced/subsets.json",
]


def write_rows() -> None:
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama("initial"))
    texts = list(dict.fromkeys(text for text, _ in reviews(50)))
    for name, part in {"train": texts[:ROWS], "queries": texts[ROWS : 2 * ROWS]}.items():
        rows = (
            {"text": text, "input_ids": [tokenizer.bos_token_id, *tokenizer(text)["input_ids"]]}
            for text in part
        )
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def index(run_path: str, rows: str) -> dict:
    settings = {"model": MODEL, "projection_dim": 0, "token_batch_size": 64, "precision": "fp32"}
    where = {"run_path": run_path, "data": {"dataset": f"{rows}.jsonl"}}
    return {"index_cfg": settings | where, "preprocess_cfg": {}}


def run_bergson() -> None:
    bank = TRAINING | {"method": SUBSETS, "save_models": True}
    Magic.from_dict(bank | {"run_path": "magic", "skip_validation": False}).execute()
    Build.from_dict(index("query_index", "queries")).execute()
    for name, precision in {"dot": "fp32", "dot_bf16": "bf16"}.items():
        scoring = {"query_path": "query_index", "precision": precision}
        Score.from_dict(index(name, "train") | {"score_cfg": scoring}).execute()
    for start, stop in (0, 3), (3, 8):
        part = {"method": SUBSETS | {"start": start, "stop": stop}, "resume": start > 0}
        Validate.from_dict(bank | part | {"run_path": "sliced", "scores": "dot"}).execute()


def main() -> None:
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_rows()
        run_bergson()
        for path in (path for pattern in KEPT for path in Path().glob(pattern)):
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, out / path)


if __name__ == "__main__":
    main()
