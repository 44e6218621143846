"""Signatures whose annotations only a type checker can resolve."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from trainlib.arguments import check_options
from trainlib.errors import SettingError
from trainlib.loop.closures import may_need_closure
from trainlib.recipe.settings import FUNCTIONS, Function

if TYPE_CHECKING:
    from torch import nn

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy")


def test_a_name_that_is_not_imported_is_left_unchecked_and_the_others_are_checked():
    def build(model: nn.Module, head: nn.Module | None = None, width: int = 1): ...

    options = {"head": "linear", "width": "3"}
    checked = check_options(build, options, "model", supplied=["model"])
    assert checked == {"head": "linear", "width": 3}
    function = Function(ModuleType("recipe"), "build_state", build, FUNCTIONS["build_state"])
    assert list(function.settings) == ["head", "width"]
    with pytest.raises(SettingError, match="whole number"):
        check_options(build, {"width": "wide"}, "model", supplied=["model"])


def test_an_optimizers_step_may_name_what_is_not_imported():
    def step(self, closure: nn.Module): ...

    assert may_need_closure(step)
