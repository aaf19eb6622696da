"""The section that says which warnings of a coming shutdown to watch for."""

from traind.core.config.values import Section, Text


class NoticesConfig(Section):
    file: Text | None = None
    """Drain when this file appears."""
