"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on until the first stop string is complete, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = stops
        self._include = include
        self.held = ""  # The end of the text so far, where it matches the start of a stop string.
        self.found: str | None = None  # The stop string that ended the text.

    def add(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        text = self.held + piece
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            self.held = ""
            return text[: end if self._include else start]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        free = next(starts, len(text)) if self._stops else len(text)
        self.held = text[free:]
        return text[:free]
