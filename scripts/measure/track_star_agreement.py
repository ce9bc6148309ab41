"""Compare `TrackStar` with bergson's, on bergson's own projection of a small random Llama.

    python scripts/measure/track_star_agreement.py PYTHON

PYTHON is that of a virtual environment which has bergson.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from language_models import GPT2, REVISIONS, as_queries, as_rows, wikitext

from tdahub.benchmarks.evaluate.score_folders import read_score_folder
from tdahub.explainers import TrackStar
from tdahub.gradients import projections


def main(python: str, folder: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=50_257)
    model, tokens = transformers.LlamaForCausalLM(config), wikitext(GPT2, 208, 16)
    model.save_pretrained(f"{folder}/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, revision=REVISIONS[GPT2])
    tokenizer.save_pretrained(f"{folder}/model")
    shapes = {
        n: tuple(x.weight.shape) for n, x in model.model.named_modules() if n.endswith("proj")
    }
    work = {"folder": folder, "train": tokens[8:], "queries": tokens[:8], "shapes": shapes}
    torch.save(work, given := f"{folder}/given.pt")
    script = str(Path(__file__).with_name("bergson_index.py"))
    subprocess.run([python, script, "track_star", given], check=True, stdout=subprocess.DEVNULL)
    theirs = torch.load(f"{folder}/projections.pt")

    def side(length: int, rank: int, seed: int, layer: str, which: str) -> torch.Tensor:
        return theirs[layer.removeprefix("model.").removesuffix(".weight"), which]

    with mock.patch.object(projections, "_side", side):
        layers = [f"model.{name}" for name in shapes]
        method = TrackStar(model, as_rows(tokens[8:]), layers=layers, rank=8)
        found = method.explain(*as_queries(tokens[:8]))
    expected = read_score_folder(Path(folder, "run", "scores"))[0]
    print(f"The cosines differ by at most {(found - expected).abs().max():.0e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
