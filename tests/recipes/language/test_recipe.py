import math
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional as F

import trainlib as tl
from recipes import language
from tests.support import main, summary, weights


def test_the_loss_is_over_real_tokens_and_padding_changes_nothing():
    model = language.build_model({"tokenizer": None, "length": 8}).eval()
    blocks = [[5, 6, 7], [9, 8, 7, 6, 5, 4]]
    alone = [model(torch.tensor([b]), labels=torch.tensor([b])).loss for b in blocks]
    batch = language.pad(blocks)
    assert language.count_items(batch) == 2 + 5
    expected = (2 * alone[0] + 5 * alone[1]) / 7
    torch.testing.assert_close(language.compute_loss(model, batch), expected)
    assert language.compute_metrics({"loss": math.log(40)}, {})["perplexity"] == pytest.approx(40)


def tiny_model(kind, **options):
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.slow
def test_a_mixture_of_experts_keeps_its_balancing_loss_in_which_padding_does_not_count():
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    batch = language.pad([[5, 6, 7], [9, 8, 7, 6, 5, 4]])
    mask = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]])
    output = model(batch["inputs"], attention_mask=mask)
    plain = F.cross_entropy(output.logits[mask.bool()], torch.tensor([6, 7, 8, 7, 6, 5, 4]))
    expected, loss = plain + 0.5 * output.aux_loss, language.compute_loss(model, batch)
    torch.testing.assert_close(loss, expected)
    router = next(p for name, p in model.named_parameters() if name.endswith("gate.weight"))
    torch.testing.assert_close(*(torch.autograd.grad(each, router) for each in (loss, expected)))

    means = {name: x.item() for name, x in language.compute_loss(model.eval(), batch).items()}
    assert means["loss"] == pytest.approx(expected.item())
    assert language.compute_metrics(means, {})["perplexity"] == pytest.approx(plain.exp().item())


@pytest.mark.slow
def test_a_models_penalty_on_its_logits_is_kept():
    small = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
    model = tiny_model("bamba", z_loss_coefficient=0.1, attn_layer_indices=[0], **small)
    logits = model(torch.tensor([[5, 6, 7]]), use_cache=False).logits[0]
    expected = F.cross_entropy(logits, torch.tensor([6, 7, 8]))
    expected += 0.1 * logits.logsumexp(-1).square().mean()
    torch.testing.assert_close(language.compute_loss(model, language.pad([[5, 6, 7, 8]])), expected)


@pytest.mark.slow
def test_the_export_loads_and_fine_tunes_alike_with_gradient_checkpointing():
    common = "--recipe recipes/language --data.length 32 --train.batch_size 8 --train.max_steps"
    main(common, "30 --eval.at_start --optimizer.lr 1e-2 --output_dir tiny")
    before, after = (r["val/perplexity"] for r in tl.read_history("tiny") if "val/loss" in r)
    assert before == pytest.approx(259, rel=0.1) and after < 15
    assert Path("tiny/analysis/step-00000030/samples.txt").read_text().count("[") >= 3
    assert len({file.stat().st_mode for file in Path("tiny/export").iterdir()}) == 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained("tiny/export")
    torch.testing.assert_close(loaded.state_dict(), weights("tiny", "best"))

    tuning = "2 --model.name tiny/export --data.tokenizer tiny/export --output_dir"
    main(common, tuning, "plain")
    main(common, tuning, "saving --model.gradient_checkpointing true")
    torch.testing.assert_close(weights("plain"), weights("saving"))
    assert summary("saving")["metrics"]["val/perplexity"] < 15
    with pytest.raises(tl.UserError, match="set data.tokenizer to tiny/export"):
        main(common, "2 --model.name tiny/export")
