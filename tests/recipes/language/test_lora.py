"""Chat tuning with LoRA, from a tiny model on the disk to its exports."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import trainlib as tl
from recipes import language
from tests.recipes.language.tiny import all_of, save_chat_model, write_rows
from tests.support import ROOT, assert_equal, column, main, summary, weights, words
from trainlib.loop.write_watch import watching

pytestmark = pytest.mark.slow

INFO = {"tokenizer": "base", "length": 64}
INPUTS = torch.tensor([[5, 9, 70, 8, 200, 6]])
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
COMMAND = words(
    "--config",
    ROOT / "configs/chat.yaml",
    "--model.name base --model.lora_rank 4 --model.lora_dropout 0.1 --data.path a.jsonl",
    "--data.length 64 --data.holdout 0.2 --train.batch_size 4 --optimizer.lr 0.02",
)


@pytest.fixture(autouse=True)
def base_and_data(fresh_start):
    save_chat_model()
    write_rows({"prompt": f"{n}?", "completion": "the" + " cat" * (n % 3)} for n in range(20))


def train(folder, *options):
    main(*map(Path, COMMAND), "--output_dir", folder, *options)


def logits(model):
    return model.eval()(input_ids=INPUTS).logits


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_and_gradients_are_those_of_a_plain_loop(checkpointing):
    settings = {
        "lora_rank": 4,
        "lora_alpha": 6,
        "lora_dropout": 0.3,
        "lora_targets": "q_proj,v_proj",
    }
    ours = language.build_model(INFO, "base", gradient_checkpointing=checkpointing, **settings)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, lora_dropout=0.3, target_modules=["q_proj", "v_proj"]
    )
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    plain = peft.get_peft_model(base, config).train()
    for name, weight in plain.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    ours.load_state_dict(plain.state_dict())
    passes = []
    ours.get_base_model().model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))

    batch = language.pad(INPUTS.tolist())
    torch.manual_seed(1)
    language.compute_loss(ours, batch).backward()
    torch.manual_seed(1)
    output = plain(input_ids=INPUTS[:, :-1]).logits[0]
    torch.nn.functional.cross_entropy(output, INPUTS[0, 1:]).backward()
    got, expected = (
        {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        for model in (ours, plain)
    )
    assert len(got) == 8 and len(passes) == (2 if checkpointing else 1)
    torch.testing.assert_close(got, expected)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"], ["embed_tokens"]])
@pytest.mark.parametrize("merge", [False, True])
def test_an_export_has_the_models_logits_and_leaves_it_as_it_was(merge, targets, monkeypatch):
    model = language.build_model(
        INFO,
        "base",
        lora_rank=2,
        lora_targets=targets,
        lora_merge=merge,
        gradient_checkpointing=True,
    )
    untuned = logits(model)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    expected, before = logits(model), {k: v.clone() for k, v in model.state_dict().items()}
    assert not torch.allclose(expected, untuned, atol=0.01)
    language.export(model, Path("export"), INFO)
    assert_equal(model.state_dict(), before)
    assert_equal(logits(model), expected)

    assert Path("export/adapter_config.json").exists() != merge
    if merge:
        shutil.rmtree("base")
    monkeypatch.chdir("export")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(Path.cwd())
    torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(Path.cwd()).chat_template


def test_a_run_learns_in_its_adapters_alone_and_resumes_evaluates_and_answers():
    options = "--train.max_steps 20 --checkpoint.every 10 --checkpoint.keep 2"
    train("run", options)
    losses = column("run", "val/loss")
    assert losses[20] < 0.7 * losses[0]
    base = transformers.AutoModelForCausalLM.from_pretrained("base").state_dict()
    for name, weight in weights("run").items():
        if "lora_" not in name:
            assert_equal(
                weight, base[name.removeprefix("base_model.model.").replace(".base_layer", "")]
            )
    answers = Path("run/analysis/step-00000020/samples.txt").read_text()
    assert "16?<|end|>\n<|start|>assistant\n\n[Answer]\nthe" in answers
    assert "[Held-out answer]\nthe cat<|end|>" in answers

    train("rest", options, "--resume run/checkpoints/step-00000010")
    assert_equal(weights("rest"), weights("run"))
    train("merged", options, "--model.lora_merge true")
    assert_equal(weights("merged"), weights("run"))
    exports = [
        transformers.AutoModelForCausalLM.from_pretrained(f"{run}/export")
        for run in ("run", "merged")
    ]
    torch.testing.assert_close(*map(logits, exports), atol=1e-4, rtol=1e-4)
    main("--mode eval --output_dir run")
    scored = json.loads(Path("run/eval-val.json").read_text())["metrics"]
    assert scored["val/loss"] == pytest.approx(summary("run")["metrics"]["val/loss"])


def test_the_validation_loss_over_uneven_batches_is_that_of_one_batch():
    model = language.build_model(INFO, "base").eval()
    val = language.build_data("a.jsonl", holdout=0.2, tokenizer="base")["val"]
    expected = language.compute_loss(model, language.pad(all_of(val))).item()
    train("run", "--train.max_steps 1 --eval.batch_size 3")  # Of 4 samples.
    assert column("run", "val/loss")[0] == pytest.approx(expected)


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(tl.UserError, match="no layer 'vproj'.*v_proj"):
        language.build_model(INFO, "base", lora_rank=2, lora_targets=["q_proj", "vproj"])
    with pytest.raises(tl.UserError, match="lora_dropout"):
        language.build_model(INFO, "base", lora_rank=2, lora_dropout=1)
    language.export(language.build_model(INFO, "base", lora_rank=2), Path("adapter"), INFO)
    with pytest.raises(tl.UserError, match="adapter is an adapter"):
        language.build_model(INFO, "adapter")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(tl.UserError, match="pip install peft"):
        language.build_model(INFO, "base", lora_rank=2)


@pytest.mark.parametrize("rank", ["null", "8"])
def test_the_export_of_a_base_model_stops_where_its_turns_end(rank):
    save_chat_model(ends_turns=False)
    write_rows([{"prompt": "a", "completion": "the cat"}] * 20)
    targets = "--model.lora_targets [down_proj,lm_head] --model.lora_dropout 0"
    train("run", f"--model.lora_rank {rank} --train.max_steps 30", targets)
    model = transformers.AutoModelForCausalLM.from_pretrained("run/export")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/export")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(written) == "the cat<|end|>"
    assert Path("run/export/adapter/adapter_config.json").exists() == (rank != "null")


def test_a_tokenizer_may_have_more_tokens_than_the_model_if_the_data_lacks_them():
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained("base")
    train("run", "--train.max_steps 1")
    assert summary("run")["status"] == "finished"
    assert Path("run/export/adapter_config.json").exists()


def test_the_words_of_another_models_tokenizer_are_refused():
    config = transformers.AutoConfig.from_pretrained("base", vocab_size=100)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    with pytest.raises(tl.UserError, match="no embedding. Set data.tokenizer"):
        train("run")


@pytest.mark.parametrize(
    ("options", "is_tied", "spare_rows"),
    [("", True, 0), ("--model.dtype nf4", False, 8), ("--model.lora_rank null", False, 0)],
)
def test_added_tokens_are_learnt_and_exported(options, is_tied, spare_rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    sizes = {"vocab_size": len(tokenizer) + spare_rows, "tie_word_embeddings": is_tied}
    config = transformers.AutoConfig.from_pretrained("base", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    tokenizer.add_tokens(["<yes>", "<no>"])
    tokenizer.save_pretrained("grown")
    write_rows([{"prompt": "a", "completion": "<yes><no>"}] * 20)
    train("run", "--data.tokenizer grown --train.max_steps 30 --model.lora_dropout 0", options)

    model = transformers.AutoModelForCausalLM.from_pretrained("run/export")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/export")
    chat = [{"role": "user", "content": "a"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    written = model.generate(torch.tensor([prompt]), max_new_tokens=2)[0, len(prompt) :]
    assert tokenizer.decode(written) == "<yes><no>"
    rows = [name for name in weights("run") if "trainable_tokens_delta" in name]
    assert bool(rows) == ("null" not in options)
    torch.testing.assert_close(logits(tl.load_run("run").float()), logits(model), **CLOSE)


def test_an_adapter_is_exported_without_a_copy_of_the_base():
    model, touched = language.build_model(INFO, "base", lora_rank=2), []
    with watching(model.get_input_embeddings().weight, lambda: touched.append(True)):
        language.export(model, Path("export"), INFO)
    assert not touched


def dtypes(weights):
    return {("lora_" in name, weight.dtype) for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("stored", "setting", "expected"),
    [
        (torch.float32, None, torch.float32),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float16, None, torch.bfloat16),
        (torch.float32, "bf16", torch.bfloat16),
        (torch.bfloat16, "float32", torch.float32),
    ],
)
def test_a_frozen_base_has_its_stored_size_and_what_trains_is_fp32(stored, setting, expected):
    save_chat_model(dtype=stored)
    model = language.build_model(INFO, "base", lora_rank=2, dtype=setting)
    assert dtypes(model.state_dict()) == {(False, expected), (True, torch.float32)}
    assert model.packs_up_to and model.has_separate_head
    assert language.build_model(INFO, "base").dtype == torch.float32
    with pytest.raises(tl.UserError, match="model.lora_rank"):
        language.build_model(INFO, "base", dtype="bf16")
    with pytest.raises(tl.UserError, match="model.dtype .*'int8'"):
        language.build_model(INFO, "base", lora_rank=2, dtype="int8")


@pytest.mark.parametrize("began_in", [torch.bfloat16, torch.float32])
def test_a_run_goes_on_in_the_type_that_its_base_began_in(began_in, monkeypatch):
    """Runs of format 2 held every base in fp32."""
    save_chat_model(dtype=torch.bfloat16)
    options = "--train.max_steps 4 --checkpoint.every 2 --checkpoint.keep 2 --model.lora_merge true"
    options += " --checkpoint.store_frozen true"
    load = transformers.AutoModelForCausalLM.from_pretrained

    def in_that_type(name, **options):
        return load(name, **options | {"dtype": began_in})

    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", in_that_type)
        train("run", options)
    train("rest", options, "--resume run/checkpoints/step-00000002")
    assert dtypes(weights("rest")) == {(False, began_in), (True, torch.float32)}
    assert_equal(weights("rest"), weights("run"))
    assert transformers.AutoModelForCausalLM.from_pretrained("rest/export").dtype == torch.float32


def test_micro_batches_of_two_are_compared_with_the_whole_on_a_base_in_bf16(capsys):
    save_chat_model(dtype=torch.bfloat16)
    train(
        "run",
        "--train.max_steps 1 --train.micro_batch_size 2 --log.level info",
        "--model.gradient_checkpointing true",
    )
    output = "".join(capsys.readouterr())
    assert "micro-batches of 2" in output and "not compared" not in output


def test_a_run_loads_the_revision_of_its_base_again_and_names_a_base_that_is_gone(monkeypatch):
    repository = Path("hub/models--team--chat").absolute()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))

    def publish(commit):
        save_chat_model(str(repository / "snapshots" / commit))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40)
    options = "--model.name team/chat --train.max_steps"
    train("run", options, "2")
    assert all("lora_" in key for key in weights("run"))
    before = logits(tl.load_run("run"))

    publish("b" * 40)
    assert_equal(logits(tl.load_run("run")), before)
    train("run", options, "3 --resume latest")
    train("next", options, "1 --init_from run")
    assert json.loads(Path("next/export/adapter_config.json").read_text())["revision"] == "a" * 40

    template = repository / "snapshots" / ("b" * 40) / "chat_template.jinja"
    template.write_text("Hello. " + template.read_text())
    with pytest.raises(tl.UserError, match="tokenizer of team/chat has changed") as refusal:
        train("run", options, "4 --resume latest")
    train("run", options, "4", str(refusal.value).partition(" add ")[2])

    shutil.rmtree(repository / "snapshots" / ("a" * 40))
    with pytest.raises(tl.UserError, match="team/chat"):
        tl.load_run("run")
