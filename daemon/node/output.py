"""Children print through the daemon, so that a closed terminal cannot break their drain."""

import asyncio
import contextlib
import logging
import os

output_log = logging.getLogger("traind.output")

_LONGEST_LINE = 1 << 16
# torch advises against a flag that traind sets on purpose, and does so past Python's filters.
_NOT_FOR_THE_USER = "find_unused_parameters=True was specified in DDP constructor"


class Output:
    """A pipe whose lines go to the log."""

    def __init__(self, rank: int | None = None) -> None:
        self._rank = rank
        self._pipe, self.child_end = os.pipe()
        self._partial_line = b""
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self.relay)

    def relay(self) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, rest = (self._partial_line + os.read(self._pipe, 1 << 20)).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            self._partial_line = rest
            for line in lines:
                self._log(line)

    def close(self) -> None:
        self.relay()
        if self._partial_line:
            self._log(self._partial_line)
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)
        os.close(self.child_end)

    def _log(self, line: bytes) -> None:
        # Of a line that a progress bar has redrawn, only the last state counts.
        text = line.rstrip().rpartition(b"\r")[2].decode(errors="replace")
        if _NOT_FOR_THE_USER not in text:
            output_log.info("%s", text, extra={"rank": self._rank})
