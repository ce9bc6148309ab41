"""Tiny transformers with random weights, saved as a pretrained model is."""

import json
import string

import torch


def tiny_bert(folder, **config):
    """A WordPiece tokenizer that spells out all but a few words, and a two-block encoder."""
    from transformers import BertConfig, BertModel, BertTokenizer

    symbols = string.ascii_lowercase + string.digits + string.punctuation
    words = "the a film plot is was very good fine great bad dull awful and cf".split()  # noqa: SIM905
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *symbols, *words]
    pieces = dict.fromkeys(pieces + [f"##{symbol}" for symbol in symbols])
    BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "max_position_embeddings": 128, "initializer_range": 0.2}
    return _saved(BertModel, BertConfig(vocab_size=len(pieces), **sizes | config), folder)


def tiny_gpt2(folder, texts=(), **config):
    """A byte-level tokenizer with merges learnt from `texts`, and a two-block tied decoder."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    end = "<|endoftext|>"
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=[end], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts or [text for text, _ in reviews(50)], trainer)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=end, eos_token=end)
    fast.save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128, "initializer_range": 0.2}
    sizes |= {"vocab_size": len(fast), "bos_token_id": 0, "eos_token_id": 0}
    return _saved(GPT2LMHeadModel, GPT2Config(**sizes | config), folder)


CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}"
)
TOOL_TEMPLATE = CHAT_TEMPLATE.replace(
    "<|im_end|>", "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>"
)
DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}


def word_tokenizer(folder, ending="$A"):
    """A token for each word of the reviews and each letter, with a chat template."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = {word for text, _ in reviews(50) for word in text.split()} | {"user", "assistant"}
    symbols = sorted({*string.ascii_lowercase, *"<|_>"} | words)
    special = ["<pad>", "<|im_end|>", "<|im_start|>", "<unk>"]
    pieces = [*special, *symbols, *(f"##{letter}" for letter in string.ascii_lowercase + "_")]
    tokenizer = Tokenizer(models.WordPiece({x: k for k, x in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=ending, special_tokens=[("<|im_end|>", 1)]
    )
    roles = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), special, strict=True))
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **roles)
    fast.save_pretrained(folder)
    return {"vocab_size": len(pieces), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}


def tiny_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**DECODER, **word_tokenizer(folder), tie_word_embeddings=True)
    return _saved(LlamaForCausalLM, config, folder)


def tiny_t5(folder):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = T5Config(**sizes, **word_tokenizer(folder, "$A <|im_end|>"), decoder_start_token_id=0)
    return _saved(T5ForConditionalGeneration, config, folder)


def tiny_vision(folder, kind="dinov2"):
    """A backbone without a head, for images of 16 pixels a side, and its processor."""
    from transformers import AutoConfig, AutoModel, BitImageProcessorPil

    crop = {"height": 16, "width": 16}
    BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=crop).save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
    sizes |= {"image_size": 16, "intermediate_size": 8, "initializer_range": 0.2}
    if kind == "resnet":
        sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    return _saved(AutoModel.from_config, AutoConfig.for_model(kind, **sizes), folder)


def chats(count, seed=0):
    """Return the reviews as conversations, in which the assistant gives the last two words."""
    parts = (text.rsplit(" ", 2) for text, _ in reviews(count, seed))
    return [
        [{"role": "user", "content": start}, {"role": "assistant", "content": " ".join(end)}]
        for start, *end in parts
    ]


def _tool_use(k):
    """Return a call whose arguments are not in the order of the alphabet, and a tool for it."""
    call = {"name": "rate", "arguments": {"film": k, "day": "a"}}
    return call, {"name": "rate", "description": "rate the film"}


def _openai(k):
    call, tool = _tool_use(k)
    calls = [{"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}]
    turns = [
        {"role": "user", "content": f"rate film {k}"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "dull"},
        {"role": "assistant", "content": "bad"},
    ]
    return {"messages": turns, "tools": [{"type": "function", "function": tool}]}


def _sharegpt(k):
    call, tool = _tool_use(k)
    turns = {"human": f"rate film {k}", "function_call": json.dumps(call), "observation": "dull"}
    turns = [{"from": role, "value": text} for role, text in (turns | {"gpt": "bad"}).items()]
    return {"conversations": turns, "system": "a film" * (k % 2), "tools": json.dumps([tool])}


def _instruction(k, context, answer, **more):
    text = "" if k % 3 else "the plot is dull"
    return {"instruction": f"rate film {k}", context: text, answer: f"bad {k}", **more}


INSTRUCTIONS = {
    "alpaca": [_instruction(k, "input", "output") for k in range(24)],
    "dolly": [_instruction(k, "context", "response", category="open_qa") for k in range(24)],
    "sharegpt": [_sharegpt(k) for k in range(24)],
    "openai": [_openai(k) for k in range(24)],
}


def reviews(count, seed=0):
    """Return `count` pairs of a short review and its label, which one word decides."""
    rng = torch.Generator().manual_seed(seed)

    def pick(*options):
        return options[int(torch.randint(len(options), (), generator=rng))]

    verdicts = (("bad", "dull", "awful"), ("good", "fine", "great"))
    return [
        (
            f"{pick('the', 'a')} {pick('film', 'plot', 'film and the plot')} {pick('is', 'was')} "
            f"{pick('', 'very ', 'very very ')}{pick(*verdicts[row % 2])}",
            row % 2,
        )
        for row in range(count)
    ]


def _saved(kind, config, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    return str(folder)
