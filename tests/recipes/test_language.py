import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import trainlib as tl
from recipes import language
from tests.support import main, summary, weights

LINES = ["café", "", "a\u2028b", "the end"]


def text_of(blocks):
    tokenizer = language.load_tokenizer(None)
    return [tokenizer.decode(blocks[index]) for index in range(len(blocks))]


def test_the_loss_is_over_real_tokens_and_padding_changes_nothing():
    model = language.build_model({"tokenizer": None, "length": 8}).eval()
    blocks = [[5, 6, 7], [9, 8, 7, 6, 5, 4]]
    alone = [model(torch.tensor([b]), labels=torch.tensor([b])).loss for b in blocks]
    batch = language.pad(blocks)
    assert language.count_items(batch) == 2 + 5
    expected = (2 * alone[0] + 5 * alone[1]) / 7
    torch.testing.assert_close(language.compute_loss(model, batch), expected)
    assert language.compute_metrics({"loss": math.log(40)}, {})["perplexity"] == pytest.approx(40)


def test_packed_text_has_each_token_as_a_target_once_and_its_end_held_out():
    Path("a.txt").write_text("abc\ndefgh\nxy\n")
    data = language.build_data("a.txt", length=4)
    assert (text_of(data["train"]), text_of(data["val"])) == (["abc\nd", "defgh", "h\n"], ["xy\n"])
    Path("a.txt").write_text("abc\ndefgh\nzz\n")
    assert text_of(language.build_data("a.txt", length=4)["val"]) == ["zz\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_and_json_lines_as_people_save_them(encoding):
    rows = [json.dumps({"id": line or 0, "body": line}, ensure_ascii=False) for line in LINES]
    Path("a.txt").write_text("\n".join(LINES), encoding, newline="\r\n")
    Path("a.JSONL").write_text("\n\n".join(rows), encoding, newline="\r\n")
    for file in ("a.txt", "a.JSONL"):
        data = language.build_data(file, column="body", pack=False)
        assert text_of(data["train"]) == ["café</s>", "a\u2028b</s>"]
    packed = language.build_data("a.JSONL", column="body")
    assert text_of(packed["train"]) == ["café</s></s>a\u2028b</s>"]


def test_a_windows_encoding_is_read_with_a_warning(caplog):
    Path("a.txt").write_text("“café”\nend\n", "cp1252")
    assert text_of(language.build_data("a.txt")["train"]) == ["“café”\n"]
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b"}\n{"txt": "c"}', "line 3 has no text .* keys are: txt"),
        ('{"text": "a"}\n{"text": \n{"text": "c"}', "line 2 is not a whole JSON object"),
        ("", "not a file with text"),
    ],
)
def test_a_bad_line_is_named(content, message):
    Path("a.jsonl").write_text(content)
    with pytest.raises(tl.UserError, match=message):
        language.build_data("a.jsonl")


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
