"""Run gradient methods at their defaults on a large model, and print their time and peak memory.

    python scripts/measure/large_models.py gpt2 [CLASS ...]
    python scripts/measure/large_models.py llama [CLASS ...]

`gpt2` is all of GPT-2 small on WikiText, at 512 tokens. `llama` is a random Llama of 1.2 billion
parameters in bfloat16, with LoRA of rank 8, at 128 tokens. Peaks are the process's.
"""

import argparse
from typing import Any

import peft
import torch
import transformers
from language_models import as_queries, as_rows, peak_gigabytes, pretrained, timed, wikitext
from transformers.initialization import no_init_weights

from tdahub import explainers

GPT2 = "openai-community/gpt2"


def llama(adapted: str | None) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        **sizes, **heads, vocab_size=128_256, tie_word_embeddings=True
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    for weight in model.parameters():
        weight.data.uniform_(-0.03, 0.03).add_(weight.ndim == 1)
    lora = peft.LoraConfig(r=8, target_modules=adapted, init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=["gpt2", "llama"])
    parser.add_argument("classes", nargs="*", default=["GradDot", "EKFAC"])
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument(
        "--adapted", help="such as all-linear; by default, peft's q_proj and v_proj"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.model == "gpt2":
        model, tokens = pretrained(GPT2, blocks_only=False), wikitext(GPT2, options.rows + 1, 512)
    else:
        model, tokens = llama(options.adapted), torch.randint(128_256, (options.rows + 1, 128))
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**30
    print(f"The weights take {weights:.2f} GB, and the process {peak_gigabytes():.2f} GB")
    for name in options.classes:
        with timed(name):
            method = getattr(explainers, name)(model, as_rows(tokens[1:]))
            scores = method.explain(*as_queries(tokens[:2]))
            del method
        assert scores[1].argmax() == 0, "A row should explain itself best."
        print(f"  {peak_gigabytes() / weights:.2f} times the weights", flush=True)


if __name__ == "__main__":
    main()
