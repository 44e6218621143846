"""The JSON that logs and summaries are written in."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from types import MappingProxyType

import numpy as np
import torch

from trainlib.checkpoint.files import to_json


@dataclass
class Score:
    value: object


def test_numbers_that_are_not_finite_become_null_at_any_depth():
    value = [np.nan, Score(torch.tensor([1.5, -torch.inf])), (np.float32("inf"),), "NaN"]
    assert to_json(value) == b'[null, {"value": [1.5, null]}, [null], "NaN"]\n'


def test_other_mappings_become_objects_and_unknown_types_become_text():
    value = MappingProxyType({1: PurePosixPath("a/b")})
    assert to_json(value) == b'{"1": "a/b"}\n'


def test_text_stays_readable_and_on_one_line():
    text = "é\x85\u2028\u2029\udcff"
    assert to_json(text).decode() == '"é\\u0085\\u2028\\u2029\\udcff"\n'
    assert json.loads(to_json(text)) == text
