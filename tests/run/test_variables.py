"""A notebook variable's checksum changes with what it holds, and with nothing else."""

import numpy as np
import pytest
import torch

import trainlib as tl
from trainlib.config.environment import digest_of
from trainlib.recipe.variables import Variables


def checksum(value):
    return Variables({"x": value}, ["x"]).checksums["x"]


def test_equal_functions_of_two_modules_differ():
    def function_of(module):
        namespace = {"__name__": module}
        exec("def make(): return ACTIVATION", namespace)
        return namespace["make"]

    assert checksum(function_of("a")) == checksum(function_of("a")) != checksum(function_of("b"))


def test_a_sparse_tensor_too_large_to_be_dense_counts_by_its_values():
    def graph(weight):
        return torch.sparse_coo_tensor([[0], [0]], [weight], (10**6, 10**6), check_invariants=True)

    assert checksum(graph(1.0)) == checksum(graph(1.0)) != checksum(graph(5.0))


def test_one_element_of_a_column_counts_by_its_value():
    column = torch.arange(6.0).view(3, 2)[:, 0]
    assert checksum(column[:1]) == checksum(torch.zeros(1)) != checksum(column[1:2])


def test_slices_of_a_mapped_file_differ():
    np.save("rows.npy", np.arange(100))
    rows = np.load("rows.npy", mmap_mode="r")
    assert checksum(rows[1:2]) == checksum(rows[1:2]) != checksum(rows[50:51])


def test_a_tokenizer_counts_by_its_vocabulary_and_not_by_its_last_call():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    before = checksum(tokenizer)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(4)
    assert checksum(tokenizer) == before
    tokenizer.add_tokens(["c"])
    assert checksum(tokenizer) != before


def test_a_password_gets_the_slow_hash_of_secrets():
    assert checksum("hunter2") == digest_of("'hunter2'")


def test_a_value_that_is_nested_too_deeply_is_named():
    chain = []
    for _ in range(2000):
        chain = [chain]
    with pytest.raises(tl.UserError, match="'x' is nested too deeply"):
        checksum(chain)
