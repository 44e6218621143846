from pathlib import Path

import trainlib as tl


def test_numbers_count_as_numbers_and_all_else_as_characters():
    names = ["B.png", "a.png", "a01.png", "a1.png", "a2.png", "a10.png"]
    assert tl.natural_sorted(reversed(names)) == names
    paths = [Path("video/9.png"), Path("video/10.png"), Path("video2/1.png")]
    assert tl.natural_sorted(reversed(paths)) == paths


def test_dictionary_order_ignores_case_and_puts_numbers_first():
    names = ["0", "2", "10", "-1", "A3", "a-1", "Apple", "apple", "Banana"]
    assert tl.natural_sorted(reversed(names), dictionary_order=True) == names
