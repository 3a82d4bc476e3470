"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on until the first stop string is complete, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = stops
        self._include = include
        self._longest = max(map(len, stops), default=0)
        self.held = ""  # The end of the text so far, where it matches the start of a stop string.
        self.found: str | None = None  # The stop string that ended the text.

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now certain to come before any stop string.

        Without `may_stop`, a stop string that this piece completes is ordinary text.
        """
        text = self.held + piece
        found = ((text.find(stop, max(len(self.held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        if may_stop and (matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]):
            end, start, self.found = min(matches)
            self.held = ""
            return text[: end if self._include else start]
        starts = range(max(len(text) - self._longest, 0), len(text))
        free = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self.held = text[free:]
        return text[:free]
