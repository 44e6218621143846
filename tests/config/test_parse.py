import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import trainlib as tl
from tests.support import ROOT
from trainlib.arguments import convert
from trainlib.config.fields import to_yaml, walk
from trainlib.config.reading import check_expansion
from trainlib.errors import hide_secrets


def parse(text="", *arguments, schema=tl.Config):
    Path("a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tl.parse_config(schema, argv=["--config", "a.yaml", *arguments])


def test_layers_merge_deeply_and_in_order():
    Path("b.yaml").write_text("train: {epochs: 2}\nmodel: {net: {depth: 2}}")
    first = "train: {epochs: 1, batch_size: 7}\nmodel: {net: {depth: 1, width: 1}}\nseed: 1"
    cfg = parse(
        first, "seed=3", "--config", "b.yaml", "--model.net.width", "-5", "--train.drop-last"
    )
    assert (cfg.train.epochs, cfg.train.batch_size, cfg.seed, cfg.train.drop_last) == (
        2,
        7,
        3,
        True,
    )
    assert cfg.model == {"net": {"depth": 2, "width": -5}} and cfg.source.name == "b"


def test_exponents_are_numbers():
    cfg = parse(
        "optimizer: {lr: 1e-4, eps: 1e-8}",
        "--optimizer.weight_decay=5e-2",
        "--optimizer.betas",
        "[0.9, 1e-1]",
    )
    assert cfg.optimizer == {
        "type": "AdamW",
        "lr": 1e-4,
        "eps": 1e-8,
        "weight_decay": 0.05,
        "betas": [0.9, 0.1],
    }


def test_another_type_drops_the_old_types_options():
    text = "optimizer: {lr: 0.5, betas: [0, 0]}\nscheduler: {type: exp, gamma: 0.9, warmup: 5}"
    cfg = parse(
        text, "--optimizer.momentum", "0.9", "--optimizer.type", "SGD", "--scheduler.type", "cosine"
    )
    assert cfg.optimizer == {"type": "SGD", "lr": 0.5, "momentum": 0.9}
    assert cfg.scheduler == {"type": "cosine", "warmup": 5}
    assert "betas" in parse(text, "--optimizer.type", "adamw").optimizer


def test_output_dir_interpolates():
    assert (
        parse("output_dir: runs/lr${optimizer.lr}", "optimizer.lr=0.5").output_dir == "runs/lr0.5"
    )


@pytest.mark.parametrize(
    "text", ["1.10", "007", "no", "true", "1e3", "a: b", "é #1", "12:30", "a,b", "C:\\new"]
)
def test_text_stays_text_on_the_command_line_and_through_config_yaml(text):
    cfg = parse("", "--output_dir", text)
    assert cfg.output_dir == text
    assert parse(to_yaml(cfg)) == cfg


def test_an_escaped_interpolation_survives_config_yaml():
    cfg = parse(r"data: {prompt: 'cost \${price}'}")
    assert cfg.data == parse(to_yaml(cfg)).data == {"prompt": "cost ${price}"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    text = (
        "data:\r\nmodel: {name: é}\r\ntrain:\r\n  precision: BF16\r\n  shuffle: no\r\n"
        "  max_steps: 1_000\r\n  ema_decay: '0.1'\r\n"
    )
    cfg = parse(text.encode(encoding))
    assert (cfg.data, cfg.model, cfg.train.precision) == ({}, {"name": "é"}, "bf16")
    assert (cfg.train.shuffle, cfg.train.max_steps, cfg.train.ema_decay) == (False, 1000, 0.1)


def test_a_copied_script_can_add_fields():
    @dataclass
    class Mine(tl.Config):
        alpha: float = tl.setting(0.5, "Mine.", above=0)
        beta: int = 1

    cfg = parse("alpha: 2", "--beta", "4", schema=Mine)
    assert (cfg.alpha, cfg.beta) == (2.0, 4)


def test_help_explains_every_key(capsys):
    with pytest.raises(SystemExit) as caught:
        parse("", "--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert caught.value.code == 0
    for key, _, rules in walk(tl.Config()):
        assert f"--{key} " in shown and rules["help"][:20] in shown


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("trian: {epochs: 1}", "", "'trian'. Did you mean 'train'"),
        ("", "--train.epoch 1", "'train.epoch'. Did you mean 'epochs'"),
        ("epochs: 1", "", "Did you mean 'train.epochs'"),
        ("", "--lr 1", "Did you mean 'optimizer.lr'"),
        ("", "--train.seed 1", "Did you mean 'seed'"),
        ("", "--train.batch_size 0", "train.batch_size must be at least 1, not 0"),
        ("", "--train.batch_size 1.5", "train.batch_size must be a whole number, not 1.5"),
        ("train: {batch_size: yes}", "", "must be a whole number, not True"),
        ("", "--train.ema_decay 0,9", "must be a number or null, not '0,9'"),
        ("", "--train.shuffle maybe", "true or false"),
        ("", "--eval.goal high", "eval.goal must be min or max"),
        ("", "--eval.every 5min", "eval.every must be above 0 and written like"),
        ("", "--log.every 0", "log.every must be above 0"),
        ("", "--train.time_limit 30", "written like 15min"),
        ("optimizer: SGD", "", "Set keys like optimizer.type"),
        ("", "--seed", "--seed needs a value"),
        ("", "b.yaml", "Write --config b.yaml"),
        ("", "--config aa.yaml", "does not exist. Did you mean 'a.yaml'"),
        ("seed: 1\nseed: 2", "", "a.yaml, line 2: found duplicate key"),
        ("train:\n\tepochs: 1", "", "line 2.*not tabs"),
        ("- 1", "", "key: value"),
        ("output_dir: ${optimiser.lr}", "", "output_dir: .*optimiser.lr"),
    ],
)
def test_mistakes_are_named(text, arguments, message):
    with pytest.raises(tl.UserError, match=message):
        parse(text, *arguments.split())


CHAIN = "data:\n  a0: x\n" + "".join(f"  a{i + 1}: ${{.a{i}}}${{data.a{i}}}\n" for i in range(60))
ALIASES = "data:\n  a0: &a0 [1]\n" + "".join(
    f"  a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrain:\n  ema_decay: 0,9", "a.yaml, line 3: .* decimals with a point"),
        ("seed: 1\noptimizer: {lr: 0,1}", "a.yaml, line 2: write decimals with a point"),
        ("train:\n  batch-size: 3", "a.yaml, line 2: Unknown .* Did you mean 'batch_size'"),
        ("\ntrain: {batch_size: 0}", "a.yaml, line 2: train.batch_size must be at least 1"),
        ("train:\n  batch_size:64", "a.yaml, line 1: .* a space after each colon"),
        ("seed: 010", "a.yaml, line 1: YAML takes 010 for a number in base 8"),
        ('data: {path: "C:\\Users"}', "a.yaml, line 1: .* 'single quotes'"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("data: {a: " + "[" * 30 + "]" * 30 + "}", "a.yaml, line 1: .* more than 20 levels"),
        ("data: {a: " + "[" * 200 + "]" * 200 + "}", "more than 20 levels"),
        ("data: " + "[" * 10**5, "nest"),
        (CHAIN, "expand without end"),
        ("data: {a: '${data.b}', b: '${data.a}'}", "in a circle"),
        (ALIASES, "expansion exceeds"),
    ],
    ids=lambda text: text[:24],
)
def test_what_would_be_misread_or_is_absurd_is_refused_with_its_line(text, message):
    with pytest.raises(tl.UserError, match=message):
        parse(text)


def test_a_code_page_is_refused_and_json_with_tabs_and_a_duplicate_key():
    with pytest.raises(tl.UserError, match="line 1.*UTF-8"):
        parse("data: {path: café}".encode("cp1252"))
    Path("b.JSON").write_text(
        '{\n\t"optimizer": {"lr": 1e-4},\n\t"data": {"a": "\\ud83d\\ude00\\/"}\n}', "utf-16"
    )
    cfg = parse("", "--config", "b.JSON")
    assert (cfg.optimizer["lr"], cfg.data) == (1e-4, {"a": "😀/"})
    Path("b.JSON").write_text('{"seed": 1,\n"seed": 2}')
    with pytest.raises(tl.UserError, match="line 2: found duplicate key seed"):
        parse("", "--config", "b.JSON")


def test_help_and_a_config_error_do_not_wait_for_torch():
    for argument in ("--help", "--sed=1"):
        command = [sys.executable, "-X", "importtime", ROOT / "train.py", argument]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "seed" in done.stdout + done.stderr and "omegaconf" in done.stderr
        assert " torch\n" not in done.stderr


@pytest.mark.slow
def test_a_config_of_any_size_is_read_back_as_it_was_written():
    names = [f"{number} {'longname' * 12}" for number in range(11_000)]
    Path("b.json").write_text(json.dumps({"data": {"class_names": names}}))
    written = to_yaml(parse("", "--config", "b.json"))
    assert len(written) > 2**20 and parse(written).data == {"class_names": names}


@pytest.mark.slow
def test_a_long_list_can_be_typed():
    assert parse("", "--data.ids", str([0] * 11_000)).data == {"ids": [0] * 11_000}


def test_plain_values_do_not_count_as_an_expansion():
    check_expansion({"data": {"ids": [0] * 110_000}})


def test_odd_text_in_json_is_read_and_read_back():
    data = {"0": "", "names": ["010", "1:30", "1e3", "no", "~", "猫😀", "a\x7f\x85\u2028b", " "]}
    Path("b.json").write_text(json.dumps({"data": data}, ensure_ascii=False), "utf-8")
    cfg = parse("", "--config", "b.json")
    assert cfg.data == parse(to_yaml(cfg)).data == data


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (
            "",
            ["--output_dir", "caf\udce9"],
            "^output_dir holds bytes that are not UTF-8: caf\ufffd",
        ),
        ("", ["--data.names", "[a, caf\udce9]"], "^data.names holds bytes that are not UTF-8"),
        ("", ["--config", "b.json"], "^b.json, line 2: data.path holds bytes that are not UTF-8"),
        ("data: {path: '${oc.env:PLACE}'}", [], "line 1: data.path holds bytes that are not UTF-8"),
        ("data: {path: !!binary 6Q==}", [], "line 1: data.path is binary data"),
        ("", ["--data.a", "[" * 25 + "]" * 25], "data.a is nested more than 20 levels"),
    ],
    ids=["typed", "typed in a list", "JSON", "environment", "binary", "deep"],
)
def test_what_config_yaml_could_not_hold_is_refused(text, arguments, message, monkeypatch):
    monkeypatch.setenv("PLACE", "caf\udce9")
    Path("b.json").write_text('{"data":\n{"path": "caf\\udce9"}}')
    with pytest.raises(tl.UserError, match=message):
        parse(text, *arguments)


@pytest.mark.parametrize(
    "name", ["loss", "val/loss", "loss/main", "position_error", "perplexity", "mae", "top1_error"]
)
def test_a_metric_that_is_named_like_a_loss_is_minimised_whatever_goal_another_had(name):
    Path("a.yaml").write_text("eval: {metric: accuracy, goal: max}")
    cfg = tl.parse_config(tl.Config, argv=["--config", "a.yaml", "--eval.metric", name])
    assert cfg.eval.goal == "min"


@pytest.mark.parametrize("name", ["accuracy", "neg_loss", "error_detection_f1", "gloss"])
def test_any_other_metric_needs_a_goal_of_its_own(name):
    Path("a.yaml").write_text("eval: {metric: mae, goal: min}")
    arguments = ["--config", "a.yaml", "--eval.metric", name]
    with pytest.raises(tl.UserError, match="eval.goal"):
        tl.parse_config(tl.Config, argv=arguments)
    assert tl.parse_config(tl.Config, argv=[*arguments, "eval.goal=max"]).eval.goal == "max"


def test_a_list_may_fit_any_member_of_a_union():
    assert convert(["a"], list[int] | list[str], "k") == ["a"]
    with pytest.raises(tl.UserError, match="each of k must be"):
        convert(["a"], list[int] | None, "k")


def test_a_secret_that_begins_with_another_is_hidden_whole(monkeypatch):
    monkeypatch.setenv("SHORT", "invented")
    monkeypatch.setenv("LONG", "invented-and-more")
    parse("data:\n  a: ${oc.env:SHORT}\n  b: ${oc.env:LONG}")
    assert hide_secrets("invented-and-more") == "${oc.env:LONG}"


def test_a_number_from_the_environment_is_a_secret_in_the_section_predict(monkeypatch):
    monkeypatch.setenv("PIN", "1234")
    cfg = tl.parse_config(tl.Config, argv=["--recipe=a.py", "--predict.pin=${oc.env:PIN}"])
    assert cfg.source.secrets == {("predict", "pin"): "${oc.env:PIN}"}
