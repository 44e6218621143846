import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

import trainlib as tl
from trainlib.checkpoint.encoding import decode, encode

text = st.text(max_size=4) | st.sampled_from(
    ["$tensor", "$dict", "a.b", "0", "__metadata__", "\udc80"]
)
keys = st.one_of(text, st.integers(), st.booleans(), st.none(), st.tuples(text, st.integers()))
dtypes = st.sampled_from(
    [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.complex128]
)
shapes = st.lists(st.integers(0, 3), max_size=3)
tensors = st.builds(
    lambda s, d: torch.arange(math.prod(s)).reshape(s).to(d).transpose(0, -1), shapes, dtypes
)
others = [
    np.float32(0.1),
    np.int64(3),
    np.float64(2),
    np.arange(6).reshape(2, 3).T,
    Path("a/b"),
    torch.half,
]
leaves = st.one_of(
    keys,
    st.floats(),
    st.binary(max_size=3),
    tensors,
    st.sampled_from(others),
    st.sets(st.integers()),
    st.lists(st.integers()).map(Counter),
)
states = st.recursive(
    leaves, lambda s: st.lists(s) | st.lists(s).map(tuple) | st.dictionaries(keys, s), max_leaves=12
)


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, torch.Tensor | np.ndarray):
        return (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())
    return repr(a) == repr(b) if isinstance(a, float) else a == b


@given(states)
def test_any_plain_state_comes_back_with_its_types(state):
    state = [state, state]  # So that tensors share memory too.
    tree, named = encode(state, "state")
    assert same(decode(json.loads(json.dumps(tree, allow_nan=False)), load(save(named))), state)


def test_tensors_whose_paths_read_alike_stay_apart():
    state = {
        "a.b": torch.tensor(1),
        "a": {"b": torch.tensor(2)},
        0: torch.tensor(3),
        "0": torch.tensor(4),
    }
    assert same(decode(*encode(state, "state")), state)


def test_a_value_that_cannot_be_stored_is_named():
    with pytest.raises(tl.UserError, match=r"tracker\['items'\]\[1\] is a function"):
        encode({"items": [1, lambda: 0]}, "tracker")
