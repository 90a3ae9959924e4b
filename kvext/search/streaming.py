"""Generating a one-row search as text."""

from kvext.search.search import Search
from kvext.search.termination import TerminatedError
from kvext.text.stop_strings import StopStrings
from kvext.text.stream import TextStream


class Streaming:
    def __init__(self, text: TextStream, max_new_tokens: int, stops: StopStrings) -> None:
        self._text = text
        self._n_left = max_new_tokens
        self._stops = stops
        self.has_ended = max_new_tokens == 0

    def advance(self, search: Search) -> str:
        """Take a step, and return whatever text that releases."""
        piece = ""
        try:
            if not search.has_finished():
                search.step()
                self._n_left -= 1
                if search.stop_reason(0) != "eos":
                    piece = self._text.add(search.next_tokens().item())
        except TerminatedError:
            self.has_ended = True
        self.has_ended |= self._n_left == 0 or search.has_finished()
        if search.has_finished():  # otherwise the next stream completes an unfinished character
            piece += self._text.flush()
        piece = self._stops.add(piece, self.has_ended)
        if self._stops.found or self._n_left == 0:
            self.has_ended = True
            search.paused_by = "stop" if self._stops.found else "length"
        return piece
