"""Against llama-cpp-python's real server, run by this Python or by TDAHUB_LLAMA_PYTHON."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.tiny_models import tiny_gpt2

PYTHON = os.environ.get("TDAHUB_LLAMA_PYTHON") or (find_spec("llama_cpp") and sys.executable)
pytestmark = pytest.mark.skipif(
    not (PYTHON and find_spec("gguf") and find_spec("openai")),
    reason="needs gguf, openai and llama-cpp-python[server] (or TDAHUB_LLAMA_PYTHON)",
)


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(
        str(Path(__file__).parents[2] / "scripts/measure/llama_server_agreement.py")
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tiny_gpt2(tmp_path_factory.mktemp("tokenizer")))
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=64, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1,
    )  # fmt: skip
    return LlamaForCausalLM(config), tokenizer


def test_the_server_gives_the_local_probabilities(script, llama):
    local, served = np.log(script["agreement"](PYTHON, *llama)).T
    assert served == pytest.approx(local, abs=1e-2)


def test_its_shifted_log_probs_without_a_start_token_are_refused(script, llama):
    assert all("misaligned" in str(error) for error in script["refusals"](PYTHON, *llama))
