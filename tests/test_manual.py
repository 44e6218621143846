"""The manual's examples, followed with the files and commands that its pages give."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.launch import launch_command_parser
from torch.optim.optimizer import register_optimizer_step_pre_hook

import trainlib as tl
from tests.cli.replay.replaying import replay
from tests.distributed.test_slurm import slurm_environment
from tests.support import (
    BASE,
    ROOT,
    assert_equal,
    column,
    fork,
    free_port,
    reset_accelerate,
    run_script,
    summary,
    weights,
)
from trainlib.cli.main import main as trainlib_command

pytestmark = pytest.mark.slow

TUTORIAL = "tutorial"
FEW_SPIRALS = ["--data.samples", "1280"]  # 20 steps an epoch.


def blocks(page, language):
    text = (ROOT / f"docs/{page}.md").read_text()
    return [
        code for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S) if kind == language
    ]


def block(page, start):
    (code,) = [code for code in blocks(page, "python") if code.startswith(start)]
    return code


def save_files(page):
    """Save each block whose first line is a comment with a file's name."""
    for code in blocks(page, "python") + blocks(page, "yaml"):
        if name := re.match(r"# (\w+\.\w+)\n", code):
            Path(name[1]).write_text(code)


def append(file, code):
    Path(file).write_text(f"{Path(file).read_text()}\n\n{code}")


def commands(page, start):
    """The words of the page's commands that start so, as bash would expand them by now."""
    scripts = blocks(page, "sh")
    for session in blocks(page, "console"):
        scripts += re.findall(r"^\$ (.*)", session, re.M)
    program = start.split()[0]
    stand_in = f'{program}() {{ echo {program} "${{@@Q}}"; }}\ncd() {{ :; }}\n'
    found = []
    for script in scripts:
        if start in script and script.startswith((program, "for ")):
            shown = subprocess.check_output(["bash", "-c", stand_in + script], text=True)
            found += [shlex.split(line) for line in shown.splitlines()]
    assert found, start
    return found


def run(command, *more):
    """Run `python train.py ...` or `trainlib ...` in this process."""
    reset_accelerate()
    if command[0] == "python":
        return runpy.run_path(command[1])["main"]([*command[2:], *more])
    with pytest.raises(SystemExit, match="^0$"):
        trainlib_command([*command[1:], *more])
    return None


@pytest.fixture
def clone():
    """What the pages use of a clone, in the test's own folder."""
    shutil.copy(ROOT / "train.py", ".")
    for name in ("configs", "examples", "launch", "recipes"):
        Path(name).symlink_to(ROOT / name)


@pytest.fixture
def spirals(monkeypatch):
    """The tutorial's project, with its files saved. Returns its training commands, in order."""
    (new,) = commands(TUTORIAL, "trainlib new")
    run(new)
    monkeypatch.chdir("spirals")
    save_files(TUTORIAL)
    return commands(TUTORIAL, "python train.py --config")


def press_ctrl_c_at_update(number, *command):
    updates = []

    def count(*_):
        updates.append(None)
        if len(updates) == number:
            os.kill(os.getpid(), signal.SIGINT)

    register_optimizer_step_pre_hook(count)
    run_script(*command)


def test_the_tutorials_run_learns_and_resumes_exactly(spirals):
    first, interrupted, again, _ = spirals
    assert run(first, *FEW_SPIRALS)["best"]["value"] > 0.6

    statuses, output, _ = fork(press_ctrl_c_at_update, 130, *interrupted[1:], *FEW_SPIRALS)
    assert statuses == [128 + signal.SIGINT], output
    assert summary("runs/killed")["status"] == "interrupted"
    run(again, *FEW_SPIRALS)
    whole, resumed = (Path(f"runs/{name}/model.safetensors") for name in ("spirals", "killed"))
    assert whole.read_bytes() == resumed.read_bytes()


@pytest.fixture
def readme_recipe(clone):
    """The README's my.py, saved beside train.py."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    Path("my.py").write_text(code)
    return Path("my.py")


def test_the_everyday_cycle_edits_compares_and_extends(readme_recipe, capsys):
    extend, first, edited, faster = commands("everyday", "python train.py")
    run(first)
    readme_recipe.write_text(readme_recipe.read_text().replace("nn.GELU", "nn.Tanh"))
    run(edited)
    run(faster)
    assert isinstance(tl.load_run("runs/my")[1], torch.nn.GELU)
    assert isinstance(tl.load_run("runs/my-2")[1], torch.nn.Tanh)

    capsys.readouterr()
    run(*commands("everyday", "trainlib compare"))
    assert "optimizer.lr" in capsys.readouterr().out and Path("compare.png").exists()

    run(extend)
    assert summary("runs/my-3")["step"] == 2 * summary("runs/my")["step"]


@pytest.mark.parametrize(
    ("message", "options", "edit"),
    [
        ("Unknown setting 'model.widht'", "--model.widht 8", None),
        ("Is a higher or a lower 'accuracy' better?", "--eval.metric accuracy", None),
        (
            "eval.metric 'accuracy' is not among the results",
            "--eval.metric accuracy --eval.goal max",
            None,
        ),
        (
            "The learning rate would fall below a millionth of its peak",
            "--scheduler.type step --scheduler.step_size 1",
            None,
        ),
        ("Step 1: the loss is nan", "", ("(x), y)", "(x), y.log())")),
        ("The optimizer's parameters got no gradient", "", ("(x), y)", "(x), y).detach()")),
        (
            "A batch's loss or its gradient is not the mean of its parts'",
            "--train.micro_batch_size 32",
            ("(x), y)", "(x), y, reduction='sum')"),
        ),
    ],
)
def test_a_mistake_gives_the_message_that_is_quoted(readme_recipe, message, options, edit):
    assert f"`{message}`" in (ROOT / "docs/errors.md").read_text()
    if edit:
        readme_recipe.write_text(readme_recipe.read_text().replace(*edit))
    with pytest.raises((tl.UserError, tl.RunError), match=f"^{re.escape(message)}"):
        run(["python", "train.py", "--recipe", "my.py"], *options.split())


@pytest.mark.system
def test_the_tutorials_edited_step_gives_the_same_weights_on_two_processes(spirals):
    (diff,) = blocks(TUTORIAL, "diff")
    lines, script = diff.splitlines(keepends=True), Path("train.py").read_text()
    before = "".join(line[1:] for line in lines if line[0] != "+")
    assert before in script
    Path("train.py").write_text(script.replace(before, "".join(line[1:] for line in lines)))
    run(spirals[-1], *FEW_SPIRALS)
    assert min(column("runs/one", "train/l1").values()) > 0

    ((program, launch, *arguments),) = commands(TUTORIAL, "accelerate launch")
    launcher = [Path(sys.executable).with_name(program), launch]
    launcher += ["--main_process_port", str(free_port())]
    subprocess.run([*launcher, *arguments, *FEW_SPIRALS], check=True, timeout=120)
    assert "2 processes" in Path("runs/two/train.log").read_text()
    torch.testing.assert_close(weights("runs/two"), weights("runs/one"), rtol=0, atol=1e-4)


def test_the_tutorials_predictions_are_those_of_the_loaded_model(spirals):
    run(spirals[0], *FEW_SPIRALS, "--train.epochs", "2")
    append("spirals.py", block(TUTORIAL, "def predict"))
    run(*commands(TUTORIAL, "python train.py --mode predict"))
    rows = Path("runs/spirals/predictions-val.jsonl").read_text().splitlines()
    assert len(rows) == 2000 and json.loads(rows[0]).keys() == {"arm", "confidence"}
    exec(block(TUTORIAL, "import torch"), names := {})
    assert_equal(dict(names["model"].state_dict()), weights("runs/spirals", "best"))


def test_fine_tuning_trains_the_head_alone_and_then_the_backbone(clone):
    save_files("optimization")
    small = ["--train.max_samples", "64", "--eval.max_samples", "16", "--model.width", "4"]
    for command in commands("optimization", "python train.py"):
        run(command, *small)

    def changed_since_pretraining(folder):
        before, after = weights("runs/pretrained"), weights(folder)
        return {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}

    assert changed_since_pretraining("runs/thaw/checkpoints/step-00000001") == {"head"}
    assert changed_since_pretraining("runs/thaw") == {"head", "backbone"}
    assert column("runs/thaw", "lr/backbone")[2] == pytest.approx(1e-4)


def test_two_optimizers_share_one_loss(spirals):
    append("spirals.py", block("optimization", "def build_optimizers"))
    run(spirals[0], *FEW_SPIRALS, "--train.epochs", "1", "--scheduler.type", "constant")
    assert column("runs/spirals", "lr/first") == {20: pytest.approx(3e-2)}
    assert column("runs/spirals", "lr/others") == {20: pytest.approx(3e-3)}


def test_a_gan_steps_its_two_optimizers_in_turn(clone):
    shutil.copy("examples/gan_recipe.py", "mine.py")
    append("mine.py", block("step", "def train_step(model, real"))
    (command,) = commands("step", "python train.py")
    run(command, "--train.max_steps", "5")
    run(command, "--train.max_steps", "5", "--recipe", "mine.py")
    assert_equal(weights("runs/mine"), weights("runs/gan_recipe"))


def test_the_joint_loss_learns_to_match_pairs(clone):
    save_files("contrastive")
    (command,) = commands("contrastive", "python train.py")
    assert run(command)["metrics"]["val/loss"] < 2  # Chance is log(512) = 6.2.


def test_lora_exports_an_adapter_that_loads_and_merges(clone):
    from tests.recipes.language.tiny import save_chat_model  # transformers is slow to import.

    save_chat_model("base")
    (rows,) = blocks("language", "json")
    Path("chats.jsonl").write_text(rows * 10)
    (command,) = commands("language", "python train.py")
    run(command, "--model.name", "base", "--train.max_steps", "3")
    exec(block("language", "import torch"), names := {})
    tuned, tokens = names["model"], names["tokenizer"]("the cat", return_tensors="pt").input_ids
    exec(block("language", "import peft"), names)

    load = names["transformers"].AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load("merged")(tokens).logits, tuned(tokens).logits)
    assert not torch.allclose(load("base")(tokens).logits, tuned(tokens).logits)


MASKED = """
import torch
TARGETS = torch.tensor([[1, 2], [torch.nan, torch.nan], [torch.nan, 9]])
def build_data(): return dict.fromkeys(["train", "val"], [{"target": row} for row in TARGETS])
def build_model(): return torch.nn.Linear(1, 1)
def compute_loss(model, batch):
    mean = batch["target"][batch["target"].isfinite()].mean()
    return {"loss": model.bias.sum() + mean, "mean": mean}
"""


def test_a_mean_over_the_known_targets_does_not_depend_on_the_batches():
    Path("masked.py").write_text(MASKED + block("recipes", "def count_items"))
    options = "--recipe masked.py --train.epochs 1 --train.micro_batch_size 1"
    result = run(["python", str(ROOT / "train.py")], *options.split())
    assert result["metrics"]["val/mean"] == pytest.approx(4)
    assert tl.read_history("runs/masked")[0]["train/mean"] == pytest.approx(4)


def test_gathered_and_streamed_metrics_match_a_direct_computation(spirals):
    for code in blocks("metrics", "python")[:2]:
        append("spirals.py", code)
    append("spirals.py", "def analyze(model, data, folder): torch.save(data['val'].tensors, 'val')")
    (command,) = commands("metrics", "python train.py")
    result = run(command, *FEW_SPIRALS, "--train.epochs", "2")

    points, arms = torch.load("val")
    chances = tl.load_run("runs/spirals")(points).softmax(1).detach()
    recalls = [(chances[arms == arm].argmax(1) == arm).float().mean() for arm in range(3)]
    assert result["best"]["value"] == pytest.approx(sum(recalls) / 3)
    median = chances[torch.arange(len(arms)), arms].median()
    assert result["metrics"]["val/median_chance"] == pytest.approx(median)


def test_the_replay_finds_the_bad_sample(clone):
    save_files("replay")
    run(*commands("replay", "python train.py"))
    ((_, _, folder),) = commands("replay", "trainlib replay")
    report = replay(run=folder)
    assert (report["step"], report["samples"][0]["index"]) == (306, 12_345)
    assert weights("found", "batch")["y"][1].item() == -999


def test_the_sweep_gives_a_row_for_each_rate(clone, capsys):
    smoke_run, *sweep = commands("tools", "python train.py")
    run(smoke_run, "--model.width", "4")
    for command in sweep:
        run(command, "--train.max_steps", "2")
    capsys.readouterr()
    run(*commands("tools", "trainlib compare"))
    assert capsys.readouterr().out.count("3 finished") == 2


def test_the_launcher_takes_the_cluster_commands(clone):
    """tests/distributed/ trains with these config files."""
    kinds = []
    for command in commands("scaling", "accelerate launch"):
        options = launch_command_parser().parse_args(command[2:])
        assert options.training_script == "train.py"
        kinds.append(yaml.safe_load(Path(options.config_file).read_text())["distributed_type"])
    assert kinds == ["MULTI_GPU", "FSDP", "MULTI_GPU"]


@pytest.mark.system
def test_the_slurm_commands_train_into_their_folders(clone):
    environment = slurm_environment(1, SLURM_ARRAY_TASK_ID="2")
    for command in commands("scaling", "sbatch"):
        script_and_arguments = command[command.index("launch/train.sbatch") :]
        job = ["bash", *script_and_arguments, *BASE, "--train.max_steps", "2"]
        subprocess.run(job, env=environment, check=True, timeout=120)
    assert summary("runs/mine")["status"] == "finished"
    assert summary("runs/seed2")["settings"]["seed"] == 2
