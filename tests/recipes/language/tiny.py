"""Tokenizers and models that are made on the spot."""

import json
import random
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from recipes import language

WORDS = ["the", "cat", "sat", "on", "a", "mat", "été", "猫", "12345", "it's", "...", " ", "\n"]
BOS, EOS, END_OF_TURN = 0, 1, 3
# With a default system message, and a line break after each turn's end.
CHAT_ML = (
    "{% if messages[0].role != 'system' %}{{ '<|start|>system\nHelp.<|end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


def some_text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def save_tokenizer(folder="tokenizer", *, kind="bytes", adds_bos=False, bos="<s>", template=None):
    """A BPE of GPT-2's kind, or of Llama 2's, which puts a space before each text."""
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(32, 127)]
    special = ["<s>", "</s>", "<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([some_text(500)], trainer)
    if adds_bos:
        pair = bos, core.token_to_id(bos)
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[pair])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def all_of(blocks):
    return [blocks[index] for index in range(len(blocks))]


def text_of(blocks):
    return [language.load_tokenizer(blocks.tokenizer).decode(block) for block in all_of(blocks)]


def save_chat_model(folder="base", *, dtype=None, ends_turns=True, width=16):
    """A tiny Llama with dropout and tied embeddings, and its tokenizer."""
    tokenizer = save_tokenizer(folder, template=CHAT_ML)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_attention_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
        initializer_range=0.2,
        bos_token_id=BOS,
        eos_token_id=[EOS, END_OF_TURN] if ends_turns else EOS,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)


def write_rows(rows, file="a.jsonl"):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
