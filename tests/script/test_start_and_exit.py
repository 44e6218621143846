"""A script skips slow work at its start and its exit, and nothing else changes by that."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import BASE, ROOT, edit_script, write_recipe

pytestmark = pytest.mark.slow

WATCHES_THE_EXIT = """
import atexit, gc, sys
SLOW = {"torch._dynamo", "sympy"}
class Notes:
    def __init__(self):
        self.file, self.cycle = open("notes", "w"), self
    def __del__(self):
        self.file.write("finalised")
        self.file.close()
notes = Notes()
def on_step_after():
    assert gc.isenabled() and gc.get_threshold()[0] < 10_000
atexit.register(lambda sys=sys: print("slow:", SLOW & sys.modules.keys()))
"""
COMPILES_LATER = """
import sys, torch
from trainlib.internals.dynamo import has_compiled_anything, put_off_importing_dynamo
put_off_importing_dynamo()
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.25)
optimizer.zero_grad()
optimizer.load_state_dict(optimizer.state_dict())
assert not has_compiled_anything() and "torch._dynamo" not in sys.modules
@torch.compile(backend="eager")
def step():
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()
step(), step()
assert has_compiled_anything() and weight.item() == 0.25
"""


def test_a_plain_run_imports_no_compiler_and_finalises_the_recipes_objects():
    recipe = write_recipe(WATCHES_THE_EXIT)
    command = [sys.executable, ROOT / "train.py", *BASE, *recipe.split()]
    assert "slow: set()" in subprocess.check_output(command, text=True)
    assert Path("notes").read_text() == "finalised"


def test_a_file_that_the_scripts_own_module_leaves_open_is_flushed():
    Path("helper.py").write_text("LOG = open('log', 'w')\ndef note(): LOG.write('step ')")
    step = "    compute_gradients()\n"
    edits = {step: f"{step}    helper.note()\n", "\nif TYPE": "import helper\nif TYPE"}
    script = edit_script(edits)
    subprocess.run([sys.executable, script, *BASE, "--train.max_steps", "2"], check=True)
    assert Path("log").read_text() == "step step "


def test_an_optimizer_can_be_compiled_after_the_compilers_import_was_put_off():
    subprocess.run([sys.executable, "-c", COMPILES_LATER], check=True, cwd=ROOT)
