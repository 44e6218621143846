"""LoRA on a base in 4 or 8 bits."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import trainlib as tl
from recipes import language
from tests.recipes.language.test_families import (
    INFO,
    assert_same_loss_and_gradients,
    load,
    save_base,
    save_quantised,
    with_pefts_adapters,
)
from tests.recipes.language.test_lora import logits, train
from tests.recipes.language.tiny import save_chat_model, write_rows
from tests.support import assert_equal, column, main, summary, weights

pytestmark = pytest.mark.slow

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}


def test_nf4_gives_the_loss_and_gradients_of_peft_but_for_rounding():
    save_base("llama")
    ours = language.build_model(INFO, "base", lora_rank=2, dtype="nf4")
    base = load(dtype=torch.bfloat16, quantization_config=transformers.BitsAndBytesConfig(**NF4))
    assert ours.packs_up_to and ours.has_separate_head
    assert_equal(*(each.get_decoder().layers[0].mlp.up_proj.weight.data for each in (ours, base)))
    assert_same_loss_and_gradients(ours, with_pefts_adapters(base, ours), within=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
        {"load_in_8bit": True},
    ],
)
def test_a_base_that_is_stored_quantised_gives_the_loss_and_gradients_of_peft(options):
    save_quantised("qwen2", **options)
    ours = language.build_model(INFO, "base", lora_rank=2)
    assert_same_loss_and_gradients(ours, with_pefts_adapters(load(), ours))


def test_a_state_dict_holds_all_of_the_base():
    save_base("llama")
    save_base("llama", "other", initializer_range=0.3)
    model = language.build_model(INFO, "base", lora_rank=2, dtype="nf4")
    other = language.build_model(INFO, "other", lora_rank=2, dtype="nf4")
    model.load_state_dict(other.state_dict())
    inputs = torch.tensor([[3, 4, 5]])
    assert_equal(model(input_ids=inputs).logits, other(input_ids=inputs).logits)


def test_no_dequantised_weight_is_kept_for_the_backward_pass():
    save_base("llama")
    layer = language.build_model(INFO, "base", lora_rank=2, dtype="nf4").get_decoder().layers[0].mlp
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        layer(torch.randn(3, 64, requires_grad=True).bfloat16())
    assert kept and max(each.numel() for each in kept) < 64 * 64


@pytest.mark.parametrize("bits", [4, 8])
def test_a_run_learns_resumes_exactly_evaluates_and_exports(bits):
    save_chat_model(width=64)
    write_rows({"prompt": f"{n}?", "completion": "the" + " cat" * (n % 3)} for n in range(20))
    options = "--train.max_steps 6 --checkpoint.every 3 --checkpoint.keep 2 --eval.every 2"
    if bits == 4:
        options += " --model.dtype nf4"
    else:
        config = transformers.BitsAndBytesConfig(load_in_8bit=True)
        load(quantization_config=config).save_pretrained("base")
    train("run", options)
    losses = column("run", "val/loss")
    assert losses[6] < 0.7 * losses[0]
    train("rest", options, "--resume run/checkpoints/step-00000003")
    assert_equal(weights("rest"), weights("run"))
    main("--mode eval --output_dir run")
    scored = json.loads(Path("run/eval-val.json").read_text())["metrics"]
    assert scored["val/loss"] == pytest.approx(summary("run")["metrics"]["val/loss"])

    quantising = {"quantization_config": transformers.BitsAndBytesConfig(**NF4)}
    exported = load("run/export", **({"dtype": torch.bfloat16} | quantising if bits == 4 else {}))
    got, expected = logits(exported).float(), logits(tl.load_run("run")).float()
    assert (got - expected).norm() < 0.1 * expected.norm()


def test_what_cannot_be_trained_is_refused(monkeypatch):
    with pytest.raises(tl.UserError, match="nf4 .* needs model.name"):
        language.build_model({"tokenizer": None, "length": 8}, lora_rank=2, dtype="nf4")
    save_quantised("llama", load_in_4bit=True)
    with pytest.raises(tl.UserError, match="needs model.lora_rank"):
        language.build_model(INFO, "plain", dtype="nf4")
    with pytest.raises(tl.UserError, match="base is quantised.*Set model.lora_rank"):
        language.build_model(INFO, "base")

    # Without a GPU, transformers would dequantise a base in mxfp4 as it loads it.
    model = load("plain")
    model.hf_quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
        transformers.Mxfp4Config()
    )
    monkeypatch.setattr(language, "load_pretrained", lambda *_, **__: model)
    with pytest.raises(tl.UserError, match="quantised with mxfp4, which has no backward pass"):
        language.build_model(INFO, "base", lora_rank=2)


def test_a_missing_package_for_a_quantised_base_is_named():
    save_base("llama", quantization_config={"quant_method": "aqlm"})
    with pytest.raises(tl.UserError, match="cannot load 'base'.*aqlm"):
        language.build_model(INFO, "base", lora_rank=2)


def test_experts_that_are_not_quantised_are_named(caplog):
    save_base("mixtral")
    language.build_model(INFO, "base", lora_rank=2, dtype="nf4")
    assert "cannot quantise the experts" in caplog.text
