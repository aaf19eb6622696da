"""Logs the start and the end of a fault that a polling loop meets again and again."""

import logging

log = logging.getLogger("traind")


class Outage:
    """Warns once when `action` begins to fail, and says so once when it works again."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._is_on = False

    def note(self, cause: str) -> None:
        if not self._is_on:
            log.warning("cannot %s: %s. Training goes on, and so do the tries", self._action, cause)
        self._is_on = True

    def clear(self) -> None:
        if self._is_on:
            log.info("can %s again", self._action)
        self._is_on = False
