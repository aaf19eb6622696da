"""On `PYTHONPATH`, this gives `faults.reach` points where the user's code has none."""

import re
import sys

import faults

from traind.core.channel import Channel

_send = Channel.send


def send(channel, message, *descriptors):
    faults.reach(f"send-{type(message).__name__}")
    _send(channel, message, *descriptors)


def audit(event, arguments):
    path = str(arguments[0]) if event == "open" else ""
    if re.search(r"/checkpoints/[^/]+/[^/]+\.partial$", path):
        faults.reach("write-manifest")
    elif re.search(r"/checkpoints/.+/batched/[^./]+$", path):
        faults.reach("read-tensors")


Channel.send = send
sys.addaudithook(audit)
