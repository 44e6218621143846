"""The command that takes the run on from before the step, and leaves that step out."""

import os
import shlex
import shutil
import sys
from itertools import count
from pathlib import Path

from trainlib.checkpoint import store
from trainlib.checkpoint.files import write_file
from trainlib.cli.replay.scratch import Scratch, layout_options, link_tree
from trainlib.cli.replay.stored import StoredRun
from trainlib.config.fields import escape
from trainlib.config.reading import load_yaml
from trainlib.report.history import METRICS
from trainlib.run.folder import is_used

START = "start"  # In the report's folder, this holds what the command reads.


def command_to_go_on(run: StoredRun, scratch: Scratch, step: int, folder: Path) -> str:
    """A run that has stopped goes on in its own folder, if that has a checkpoint to go on from.

    Any other is forked, so that a live, a finished or a read-only run stays as it is. The
    checkpoint is then kept beside the report, where no run can prune it.
    """
    launch = run.launch_of(step)
    directory, kept = Path(str(launch["directory"])), folder / START
    is_here = directory.resolve() == Path.cwd()

    def spell(path: Path) -> str:
        is_below = is_here and path.absolute().is_relative_to(Path.cwd())
        return str(path.absolute().relative_to(Path.cwd()) if is_below else path.resolve())

    config = kept / f"{run.record.get('name') or 'run'}.yaml"
    write_file(config, launch["config"].encode())
    skipped = {step}
    for each in (launch, run.launches[-1]):
        skipped.update(load_yaml(each["config"])["train"].get("skip_steps", ()))
    options = ["--config", spell(config), "--train.skip_steps", ",".join(map(str, sorted(skipped)))]
    options += layout_options(launch, run.processes_for(launch))

    own = store.by_step(run.folder / "checkpoints")
    usable = [at for at in scratch.checkpoints if launch["step"] <= at < step]
    usable_own = [at for at in usable if at in own and scratch.originals.get(at) == own[at]]
    can_go_on = run.status in ("failed", "interrupted") and os.access(run.folder, os.W_OK)
    output_dir = run.folder if can_go_on and (usable_own or not own) else _fork(run, step)
    options += ["--output_dir", escape(spell(output_dir))]
    if output_dir == run.folder and usable_own:
        options += ["--resume", escape(spell(own[max(usable_own)]))]
    elif usable:
        checkpoint = kept / "checkpoints" / store.checkpoint_name(max(usable))
        link_tree(scratch.checkpoints[max(usable)], checkpoint)
        if (run.folder / METRICS).is_file():  # A fork takes its earlier rows from there.
            write_file(kept / METRICS, (run.folder / METRICS).read_bytes())
        options += ["--resume", escape(spell(checkpoint))]

    words = [f"{name}={shlex.quote(value)}" for name, value in launch["environment"].items()]
    words.append(
        shlex.join([*_launcher(run.processes_for(launch)), spell(Path(str(launch["script"])))])
    )
    command = " ".join([*words, shlex.join(options)])
    return command if is_here else f"(cd {shlex.quote(str(directory))} && {command})"


def _fork(run: StoredRun, step: int) -> Path:
    """A folder beside the run that is not in use."""
    folder = run.folder.resolve()
    parent = folder.parent if os.access(folder.parent, os.W_OK) else Path("runs")
    name = f"{folder.name}-skip-{step}"
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(parent / each for each in names if not is_used(parent / each))


def _launcher(processes: int) -> list[str]:
    on_the_path = shutil.which("python")
    is_this_one = on_the_path and Path(on_the_path).parent.samefile(Path(sys.executable).parent)
    python = "python" if is_this_one else sys.executable
    if processes == 1:
        return [python]
    return [python, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"]
