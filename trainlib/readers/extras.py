"""Import a package that trainlib does not install by itself."""

import importlib
from typing import Any

from trainlib.errors import UserError


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise UserError(f"This needs {package}. Run: pip install {package}") from None
