"""The header, the bar and the table of validations, as a terminal of some width shows them."""

import os
import pty
import re
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyte
import pytest

from tests.support import train, write_recipe

MANY = """
def compute_metrics(means, outputs):
    return {f"score_of_class_{number}": number / 8 for number in range(8)}
"""


def read_all(descriptor):
    shown = b""
    with suppress(OSError):
        while chunk := os.read(descriptor, 4096):
            shown += chunk
    return shown.decode()


def in_terminal(columns, *arguments):
    """Returns the lines on the screen after a run, and each state of the bar."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (100, columns))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_all, ours)
        with (
            os.fdopen(theirs, "w", encoding="utf-8") as terminal,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(sys, "stdout", terminal)
            patch.setenv("TOY_DELAY", "0.02")
            train("run", "--train.epochs 2", *arguments)
    os.close(ours)
    screen = pyte.Screen(200, 100)  # It is wider, so that a line which is too long shows.
    pyte.Stream(screen).feed(reading.result())
    bars = [line for line in reading.result().split("\r") if "%|" in line]
    return [line.rstrip() for line in screen.display if line.strip()], bars


@pytest.mark.slow
@pytest.mark.parametrize("columns", [60, 80, 120])
def test_everything_fits_and_no_metric_is_lost(columns):
    lines, bars = in_terminal(columns, write_recipe(MANY))
    assert max(map(len, lines + bars)) <= columns
    assert not any("%|" in line for line in lines)
    assert min(len(bar.split("|")[1]) for bar in bars) >= 10
    assert re.search(r"step 26/26  loss \S+ .* left", bars[-1])
    assert "\n".join(lines).count("val/score_of_class_7 0.8750") == 4  # Two rows, last and best.


@pytest.mark.slow
def test_a_table_that_fits_has_its_values_below_their_headings():
    lines, _ = in_terminal(80)
    first = next(number for number, line in enumerate(lines) if "val/loss" in line)
    ends = [[word.end() for word in re.finditer(r"\S+", line)] for line in lines[first : first + 3]]
    assert ends[0] == ends[1][: len(ends[0])] == ends[2][: len(ends[0])]
