"""Errors from the user's code, shown without traind's own frames."""

import sysconfig
import traceback
from pathlib import Path

import torch

_OURS = str(Path(__file__).parent)
_LIBRARIES = (_OURS, str(Path(torch.__file__).parent), "<frozen ")
_IMPORTLIB = str(Path(sysconfig.get_path("stdlib"), "importlib"))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")


def user_traceback(error: BaseException) -> str | None:
    """The traceback from where it enters the user's code, or nothing if it never does."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith((*_LIBRARIES, _IMPORTLIB)):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)) if entry else None
