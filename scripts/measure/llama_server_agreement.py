"""Does llama-cpp-python's server give the local evaluator's probabilities, on the same weights?

    python scripts/measure/llama_server_agreement.py --python ENV/bin/python

ENV has llama-cpp-python with its server; this environment needs the gguf package. The model is
written as float32 GGUF and served on loopback. It is then served again without its start token,
where that server shifts its log-probabilities by one place, and must be refused.
"""

import argparse
import json
import math
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tdahub.errors import EvaluatorError
from tdahub.evaluators import ApiConfig, GenerativeEvaluator, api_to_generative_model, score_all

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M", "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
SHOTS = "Review: a warm , funny film\nSentiment: positive\n\nReview: "
CASES = [
    ("The capital of France is", [" Paris"]),
    ("The capital of France is ", ["Paris", "Paris, of course", "Lyon"]),
    ("Water freezes at", [" 0 degrees Celsius", " zero"]),
    ("Question: is ice hot?\nAnswer:\n", ["No", "no"]),
    (SHOTS + "dull and far too long\nSentiment:", [" negative"]),
    (SHOTS + "a small wonder\nSentiment:", [" positive", " pos"]),
    ("We met at the café in", [" Zürich", " 東京", " 京都"]),
    ("Thank you 🙂", [" 🙂"]),
    ("<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n", ["Hello"]),
    ("All rights reserved", ["."]),
]
_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk",
    "lm_head": "output", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}  # fmt: skip


def write_gguf(path: Path, model: Any, tokenizer: Any, *, add_bos: bool) -> None:
    """Write a Llama model with a byte-level BPE tokenizer like SmolLM2's."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    ids, special = range(config.vocab_size), tokenizer.added_tokens_decoder
    kinds = gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in ids])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(add_bos)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates the two halves of a head, and llama.cpp neighbouring pairs.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        writer.add_tensor(name, weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def served(python: str, model: Any, tokenizer: Any, *, add_bos: bool) -> Iterator[Any]:
    """Yield an evaluator of `model` behind a real server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "model.gguf"), Path(folder, "log")
        write_gguf(path, model, tokenizer, add_bos=add_bos)
        options = {"model": path, "host": "127.0.0.1", "port": port, "n_ctx": 256}
        options |= {"n_threads": 1, "n_threads_batch": 1, "logits_all": True, "verbose": False}
        options |= {"type_k": 0, "type_v": 0}  # float32 keys and values, in place of float16
        command = [python, "-m", "llama_cpp.server", *(f"--{k}={v}" for k, v in options.items())]
        with (
            log.open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=output) as run,
        ):
            try:
                while "Uvicorn running" not in log.read_text():
                    if run.poll() is not None:
                        raise RuntimeError(f"The server did not start:\n{log.read_text()}")
                    time.sleep(0.1)
                address = f"http://127.0.0.1:{port}/v1"
                config = ApiConfig(address, "", timeout=600, max_concurrency=1, cache=False)
                yield GenerativeEvaluator(api_to_generative_model("model", config))
            finally:
                run.kill()


def agreement(python: str, model: Any, tokenizer: Any) -> list[tuple[float, float]]:
    """Return the local and the served probability of each case."""
    prompts, outputs = zip(*CASES, strict=True)
    local = score_all(GenerativeEvaluator(model, tokenizer, add_bos=True), prompts, outputs)
    with served(python, model, tokenizer, add_bos=True) as remote:
        return list(zip(local, score_all(remote, prompts, outputs), strict=True))


def refusals(python: str, model: Any, tokenizer: Any) -> list[str | None]:
    """Return the error of each case, from a server whose model has no start token."""
    errors: list[str | None] = []
    with served(python, model, tokenizer, add_bos=False) as remote:
        for case in CASES:
            try:
                remote(*case)
                errors.append(None)
            except EvaluatorError as error:
                errors.append(str(error))
    return errors


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default=sys.executable, help="has llama_cpp.server")
    python = parser.parse_args().python
    model = AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    pairs = agreement(python, model, tokenizer)
    for (local, remote), (prompt, outputs) in zip(pairs, CASES, strict=True):
        print(f"{local:.6e}  {remote:.6e}  {prompt[-30:]!r} {outputs}")
    print(f"Largest difference in probability: {max(abs(a - b) for a, b in pairs):.1e}")
    print(f"Largest difference in its log: {max(abs(math.log(a / b)) for a, b in pairs):.1e}")
    errors = refusals(python, model, tokenizer)
    print(f"Without a start token, {sum(map(bool, errors))} of {len(errors)} cases are refused:")
    print(*dict.fromkeys(filter(None, errors)), sep="\n")


if __name__ == "__main__":
    main()
