"""Each function of a recipe gets the keys that it names, of the section that serves it."""

import json
import runpy
from pathlib import Path
from types import ModuleType

import pytest

import trainlib as tl
from tests.support import ROOT, column, main, summary, train, write_recipe
from trainlib.recipe.settings import settings_of

SHORT = "--train.max_steps 2"
NOTING = """
import copy, json
def note(name, value):
    with open("notes.jsonl", "a") as file:
        print(json.dumps({name: value}), file=file)
"""
ALL = """
def build_collate(split, a=0):
    note("build_collate", a)
    return torch.utils.data.default_collate
def build_frozen(model, a=0):
    note("build_frozen", a)
    return copy.deepcopy(model)
def build_state(model, b=0):
    note("build_state", b)
    return {}
def export(model, folder, c=0): note("export", c)
def count_items(batch, a=0):
    note("count_items", a)
    return len(batch["y"])
def train_step(model, batch, optimizer, /, b=0):
    note("train_step", b)
    compute_loss(model, batch)["loss"].backward()
    optimizer.step()
    return 0.0
def on_step_after(progress, c: float, **others): note("hook", [c, "a" in others])
def predict(model, batch, a=0):
    note("predict", a)
    return {"y": batch["y"]}
def compute_metrics(means, outputs, b: str = ""):
    note("compute_metrics", b)
    return {}
def analyze(model, data, folder, a=0, c=5): note("analyze", [a, c])
"""
BEAMS = """
def predict(model, batch, beams: int = 1, length: int = 1):
    return {"score": [beams * length] * len(batch["y"])}
def compute_metrics(means, outputs): return {"score": outputs["score"][0]}
"""


def notes():
    found = {}
    for line in Path("notes.jsonl").read_text().splitlines():
        found |= json.loads(line)
    return found


def score(*options):
    return main("--mode eval --output_dir run", *options)


def test_each_function_gets_the_keys_that_it_names():
    train(
        "run",
        write_recipe(NOTING + ALL),
        SHORT,
        "--data.a 1 --model.a 2 --model.b 3 --model.c 4 --loss.a 5 --loss.b 6 --loss.c 1e-3",
        "--predict.a 8 --predict.b 1.10",
    )
    assert notes() == {
        **{"build_collate": 1, "build_frozen": 2, "build_state": 3, "export": 4},
        **{"count_items": 5, "train_step": 6, "hook": [0.001, False]},
        **{"predict": 8, "compute_metrics": "1.10", "analyze": [8, 5]},
    }


METHODS = """
class Net(nn.Sequential):
    def on_step_after(self, progress, momentum=0.99): note("hook", momentum)
    def train_step(self, batch, optimizer, clip=0.2):
        note("train_step", clip)
        compute_loss(self, batch)["loss"].backward()
        optimizer.step()
        return 0.0
def build_model(): return Net(nn.Linear(6, 3))
"""


def test_the_models_methods_have_settings_too():
    recipe = write_recipe(NOTING + METHODS)
    train("run", recipe, SHORT, "--loss.momentum 0.5 --loss.clip 0.1")
    assert notes() == {"hook": 0.5, "train_step": 0.1}
    main("--mode predict --output_dir run")
    with pytest.raises(tl.UserError, match="'loss.clp'. Did you mean 'clip'"):
        train("other", recipe, "--loss.clp 0.1")


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--predict.beam 2", BEAMS, "'predict.beam'. Did you mean 'beams'"),
        ("--loss.beams 2", BEAMS, "'loss.beams'. Did you mean 'predict.beams'"),
        ("--predict.beams many", BEAMS, "predict.beams must be a whole number"),
        ("--predict.beams 2", "del predict", "Unknown setting 'predict.beams'"),
        ("--predict.outputs 2", "def predict(model, batch, outputs=None): ...", "Unknown"),
        ("--model.opset 2", "def export(model, folder, **rest): ...", "Unknown"),
        ("--loss.batch 2", "def on_step_after(batch=None, **rest): ...", "Unknown"),
        ("--loss.a 2", "def compute_joint_loss(model, features, a=1): ...", "Unknown"),
        ("--loss.rate x", "def on_step_after(rate=0.1): ...", "loss.rate must be a"),
        ("", "def export(model, folder, opset): ...", "'model.opset' is required. export"),
        ("", "def on_step_after(modle): ...", "Did you mean to name it 'model'"),
        ("", "def on_step_before(loss): ...", "cannot be given 'loss'"),
    ],
)
def test_a_mistake_in_a_setting_is_named_before_anything_is_written(options, code, message):
    with pytest.raises(tl.UserError, match=message):
        train("run", write_recipe(code), options)
    assert not Path("run").exists()


SAME_NAMES = """
def build_data(split="a", state="b"):
    note("build_data", [split, state])
    return {"train": Points(32, 1, 0)}
def build_collate(split):
    note("build_collate", split)
    return torch.utils.data.default_collate
toy_loss = compute_loss
def compute_loss(model, batch, loss="c", data="d"):
    note("compute_loss", [loss, data])
    return toy_loss(model, batch)
def on_step_after(loss, data, lr=0, step=0): note("hook", [float(loss) > 0, list(data), lr, step])
"""


def test_a_setting_does_not_replace_a_supplied_value_of_the_same_name():
    options = "--data.split s --data.state t --loss.loss u --loss.data v --loss.lr 1 --loss.step 2"
    train("run", write_recipe(NOTING + SAME_NAMES), SHORT, options)
    assert notes() == {
        "build_data": ["s", "t"],
        "build_collate": "train",
        "compute_loss": ["u", "v"],
        "hook": [True, ["train"], 1, 2],
    }


SHARING = """
def build_model({parameter}):
    note("build_model", locals())
    return nn.Sequential(nn.Linear(6, 3))
def export(model, folder, kind="half"): note("export", kind)
"""


@pytest.mark.parametrize(
    ("parameter", "options", "built", "exported", "is_shared"),
    [
        ("**rest", "--model.kind a --model.b 1", {"rest": {"kind": "a", "b": 1}}, "a", True),
        ("**rest", "--model.b 1", {"rest": {"b": 1}}, "half", False),
        ("kind='full'", "--model.kind a", {"kind": "a"}, "a", True),
        ("kind='full'", "", {"kind": "full"}, "half", False),
        ("kind='half'", "--model.kind a", {"kind": "a"}, "a", True),
    ],
)
def test_a_key_that_may_mean_two_things_goes_to_both_and_is_mentioned(
    parameter, options, built, exported, is_shared, capsys
):
    train("run", write_recipe(NOTING + SHARING.format(parameter=parameter)), SHORT, options)
    assert notes() == {"build_model": built, "export": exported}
    assert capsys.readouterr().out.count("model.kind goes to build_model and export") == is_shared


def test_eval_and_predict_inherit_the_section_predict_and_can_change_it():
    train("run", write_recipe(BEAMS), SHORT, "--predict.beams 2 --predict.length 5")
    inherited, changed = score(), score("--predict.beams 3")
    assert (inherited["metrics"]["val/score"], changed["metrics"]["val/score"]) == (10, 15)
    assert inherited["file"] != changed["file"]
    assert changed["made_from"]["predict"] == {"beams": 3, "length": 5}
    file = main("--recipe mine.py --mode predict --output_dir run --predict.length 7")["file"]
    assert json.loads(Path(file).read_text().splitlines()[0]) == {"score": 14}
    for typo in ("--predict.beam 3", "--predict.beam.width 3"):
        with pytest.raises(tl.UserError, match="Did you mean 'beams'"):
            score(typo)


def test_an_edit_of_predict_in_the_config_is_not_ignored():
    write_recipe(BEAMS)
    config = "recipe: mine.py\ntrain: {max_steps: 2}\npredict: {beams: 2}"
    Path("a.yaml").write_text(config)
    main("--config a.yaml --output_dir run")
    Path("a.yaml").write_text(config.replace("beams: 2", "beams: 3"))
    with pytest.raises(tl.UserError, match="edited since .* in predict.beams"):
        score("--config a.yaml")
    assert score("--config a.yaml --resume latest")["metrics"]["val/score"] == 3


def test_other_predict_settings_do_not_turn_off_the_check_of_the_loss(monkeypatch):
    code = "toy_loss = compute_loss\ndef compute_loss(model, batch):\n"
    code += "    return toy_loss(model, batch)['loss'] + float(os.environ.get('SHIFT', 0))"
    train("run", write_recipe(BEAMS + code), SHORT)
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(tl.UserError, match="the run recorded"):
        score("--predict.beams 3")


@pytest.mark.parametrize(("metric", "keeps_best"), [("score", False), ("loss", True)])
def test_a_resume_with_other_predict_settings_must_be_asked_for(metric, keeps_best):
    options = write_recipe(BEAMS), f"--eval.metric {metric} --eval.goal max --optimizer.lr 0.02"
    train("run", *options, SHORT, "--predict.beams 9")
    with pytest.raises(tl.UserError, match="predict.beams: 9 -> 2"):
        train("run", *options, SHORT, "--predict.beams 2")
    train("run", *options, "--train.max_steps 13 --predict.beams 2 --resume latest")
    assert summary("run")["best"]["step"] == (2 if keeps_best else 13)


def test_a_required_setting_is_not_needed_where_its_function_is_not_called():
    code = "def build_collate(split, rate): return torch.utils.data.default_collate\n"
    code += "def predict(model, batch, beams): return {'y': batch['y']}\n"
    train("run", write_recipe(code), SHORT, "--data.rate 1 --predict.beams 2")
    assert tl.load_run("run")[0].in_features == 6
    write_recipe(code.replace("beams", "width"))
    assert "val/loss" in score()["metrics"]
    with pytest.raises(tl.UserError, match="'predict.width' is required"):
        main("--mode predict --output_dir run")


COUNTING = "def on_eval_after(data, metrics): metrics['known'] = len(data['train'])"


def test_a_hook_gets_the_splits_in_training_and_in_eval_also_with_the_released_script():
    old_main = runpy.run_path(str(ROOT / "tests/fixtures/v3/code/train.py"))["main"]
    old_main(f"{write_recipe(COUNTING)} {SHORT} --data.size 50 --output_dir run".split())
    assert set(column("run", "val/known").values()) == {50}
    assert old_main(["--mode", "eval", "--output_dir", "run"])["metrics"]["val/known"] == 50


def test_the_list_of_settings_has_the_hooks_and_no_supplied_value():
    module = ModuleType("recipe")
    code = """
def build_model(info, frozen=True, width=1): ...
def export(net, path, width=2, opset=17): ...
def on_step_after(model, data, outputs, momentum=0.99): ...
def predict(model, batch, outputs=None, predictions_folder=None, beams=4): ...
"""
    exec(code, vars(module))
    found = settings_of(module)
    assert {key: {n: p.default for n, p in found[key].items()} for key in found} == {
        "model": {"frozen": True, "width": 1, "opset": 17},
        "loss": {"momentum": 0.99},
        "predict": {"beams": 4},
    }


def test_text_that_looks_like_a_number_is_stored_as_text():
    recipe = write_recipe("def build_collate(split, version: str = ''): assert version == '1.10'")
    run = train("run", recipe, SHORT, "--data.version 1.10")
    assert summary(run)["settings"]["data.version"] == "1.10"
    assert main("--mode eval --output_dir run")["metrics"] == summary(run)["best"]["metrics"]
