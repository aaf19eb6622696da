"""Lets a test strike from inside the user's own code, at a named point, step and rank."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path


def folder():
    return Path(os.environ.get("TOY_FOLDER", "/nonexistent"))


def append(name, line):
    if folder().is_dir():
        with (folder() / name).open("a") as file:
            file.write(f"{line}\n")


def reach(point):
    """Carry out what the test has planted for this point and rank, if anything."""
    rank = os.environ.get("RANK", "0")
    planted = folder() / f"fault.{point}.{rank}"
    try:
        fault = json.loads(planted.read_text())
        if not fault["always"]:
            planted.unlink()
    except FileNotFoundError:
        return
    append(f"reached.{point}", rank)
    match fault["action"]:
        case "hold":
            while not (folder() / f"release.{point}").exists():
                time.sleep(0.005)
        case "hang":
            stuck_in_user_code()
        case "raise":
            raise RuntimeError(f"planted bug on rank {rank}")
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(0)
        case name:
            os.kill(os.getpid(), signal.Signals[name])


def stuck_in_user_code():
    time.sleep(3600)
