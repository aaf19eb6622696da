"""Errors from the user's code, shown without traind's own frames."""

import re
import sysconfig
import traceback
from pathlib import Path

import torch

_OURS = [
    str(Path(__file__).parents[1] / name) for name in ("state", "worker", "trainer", "integrations")
]
_LIBRARIES = (*_OURS, str(Path(torch.__file__).parent), "<frozen ")
_IMPORTLIB = str(Path(sysconfig.get_path("stdlib"), "importlib"))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")


def is_device_fault(error: BaseException) -> bool:
    """Whether the GPU failed or was full, which no config is to blame for and a restart may mend.

    The text counts too, since `load_state_dict` folds what it meets into an error of its own.
    """
    is_typed = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
    return is_typed or bool(
        re.search("CUDA (driver )?error|CUDA out of memory|initialize CUDA", str(error))
    )


def user_traceback(error: BaseException) -> str | None:
    """The traceback from where it enters the user's code, or nothing if it never does."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith((*_LIBRARIES, _IMPORTLIB)):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)) if entry else None
