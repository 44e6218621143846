"""On a tiny model of each common family, the recipe gives what transformers and peft give.

With ALL_FAMILIES=1 it tries more families, and each with all the settings. That takes long.
"""

import itertools
import os
import warnings

import peft
import pytest
import torch
import transformers

from recipes import language
from recipes.language import generation
from tests.recipes.language.test_packing import SAMPLES, one_by_one

pytestmark = pytest.mark.slow

INFO = {"tokenizer": "base", "length": 64}
SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
HEAD = {"head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
COMMON = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": HEAD,
    "gemma2": HEAD,
    "gemma3_text": HEAD,
    "phi3": {},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "gpt_neox": {},
    "mixtral": LOCAL_EXPERTS,
    "qwen3_moe": EXPERTS,
    "deepseek_v3": EXPERTS | ROUTED | LATENT | {"v_head_dim": 16},
    "gpt_oss": HEAD | LOCAL_EXPERTS,
}
OTHERS = {
    "bloom": {},
    "cohere": {},
    "falcon": {},
    "gemma": HEAD,
    "glm4": HEAD,
    "glm4_moe": EXPERTS | ROUTED,
    "gpt_bigcode": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "gptj": {"rotary_dim": 8},
    "granite": {"logits_scaling": 2.0},
    "granitemoe": LOCAL_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "olmo2": {},
    "olmoe": EXPERTS,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "dropout": 0},
    "phi": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": HEAD | LINEAR_ATTENTION,
    "qwen3_next": HEAD | LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 16},
    "smollm3": {},
    "stablelm": {},
    "starcoder2": {},
}
if os.environ.get("ALL_FAMILIES"):
    FAMILIES = [*COMMON, *OTHERS]
    CASES = [
        "-".join([kind, training, *more])
        for kind, training in itertools.product(FAMILIES, ["whole", "lora", "nf4"])
        for more in ([], ["checkpointing"], ["compiled"], ["checkpointing", "compiled"])
    ]
else:
    FAMILIES = ["llama", "gpt2", "mixtral"]
    CASES = [
        *(f"{kind}-{way}" for kind in COMMON for way in ("whole", "lora", "nf4-checkpointing")),
        "llama-whole-checkpointing-compiled",
        "gpt2-lora-compiled",
        "qwen2-nf4-checkpointing-compiled",
    ]


def save_base(kind, folder="base", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | (COMMON | OTHERS)[kind] | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)


def load(folder="base", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def save_quantised(kind, **options):
    save_base(kind, "plain")
    config = transformers.BitsAndBytesConfig(**options)
    load("plain", quantization_config=config).save_pretrained("base")


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def with_pefts_adapters(base, ours):
    """Return `base` with adapters that do something, and give `ours` the same."""
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    with warnings.catch_warnings(action="ignore"):
        plain = peft.get_peft_model(base, config)
    assert trained(plain).keys() == trained(ours).keys()
    for name, weight in trained(plain).items():
        trained(ours)[name].data.copy_(torch.nn.init.normal_(weight, std=0.05))
    return plain.train()


def assert_same_loss_and_gradients(ours, plain, compute_loss=language.compute_loss, within=1e-4):
    results = []
    losses = compute_loss(ours, language.pad(SAMPLES)), one_by_one(plain, SAMPLES)
    for loss, model in zip(losses, (ours, plain), strict=True):
        weights = [weight for _, weight in sorted(trained(model).items())]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        results.append((loss, torch.cat([each.flatten() for each in gradients])))
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() < within * expected.norm()


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_are_those_of_transformers_and_peft(case):
    kind, training, *more = case.split("-")
    if training == "nf4":  # Stored so, since it can then compute in fp32.
        save_quantised(kind, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    else:
        save_base(kind)
    rank = None if training == "whole" else 2
    checkpointing = "checkpointing" in more
    ours = language.build_model(INFO, "base", gradient_checkpointing=checkpointing, lora_rank=rank)
    plain = with_pefts_adapters(load(), ours) if rank else load().train()
    compute_loss = language.compute_loss
    if "compiled" in more:
        torch.compiler.reset()
        is_one_graph = kind in ("llama", "gpt2", "qwen2")
        compute_loss = torch.compile(
            compute_loss, backend="aot_eager", dynamic=False, fullgraph=is_one_graph
        )
    assert_same_loss_and_gradients(ours, plain, compute_loss)


@pytest.mark.parametrize("dtype", [None, "nf4"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_merged_export_has_the_models_logits(kind, dtype, tmp_path):
    save_base(kind)
    ours = language.build_model(INFO, "base", lora_rank=2, dtype=dtype).eval()
    for weight in trained(ours).values():
        torch.nn.init.normal_(weight, std=0.05)
    language.save_merged(ours, tmp_path / "merged")
    inputs = torch.tensor([SAMPLES[0]["tokens"]])
    merged = load(tmp_path / "merged")
    assert {weight.dtype for weight in merged.parameters()} == {torch.float32}
    expected = ours.float()(input_ids=inputs).logits
    assert (merged(inputs).logits - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", FAMILIES)
def test_answers_in_a_batch_are_those_that_each_prompt_gets_alone(kind):
    save_base(kind, eos_token_id=list(range(1, 32, 5)))
    ours, plain = language.build_model(INFO, "base", lora_rank=2).eval(), load()
    prompts = [[5, 6, 7, 8, 9, 3], [9], [4, 6, 7]]
    options = {"max_new_tokens": 6, "do_sample": False}
    alone = [plain.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]
    assert generation._generate(ours, language.load_tokenizer(None), prompts, **options) == alone


def test_a_model_that_sees_later_tokens_is_refused():
    config = transformers.BertConfig(**SIZES)
    transformers.BertForMaskedLM(config).save_pretrained("base")
    with pytest.raises(language.UserError, match="base is not a causal model"):
        language.build_model(INFO, "base")
    config.is_decoder = True
    transformers.BertLMHeadModel(config).save_pretrained("base")
    language.build_model(INFO, "base")
