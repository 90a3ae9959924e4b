"""Keeps the conversations of recent responses in memory, for `previous_response_id`."""

import json
import threading
from collections import OrderedDict

from kvext.errors import shown
from kvext.server.refusals import Refusal
from kvext.text.messages import Message

MOST_BYTES = 64 << 20
_ENTRY_BYTES = 256  # what Python needs for an entry, besides its JSON


class ResponseStore:
    """Holds one API key's conversations as JSON, and drops the least recently used."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._n_bytes = 0

    def add(self, response_id: str, messages: list[Message]) -> None:
        text = json.dumps(messages)
        with self._lock:
            self._texts[response_id] = text
            self._n_bytes += len(text) + _ENTRY_BYTES
            while self._n_bytes > MOST_BYTES:
                _, dropped = self._texts.popitem(last=False)
                self._n_bytes -= len(dropped) + _ENTRY_BYTES

    def messages(self, response_id: str) -> list[Message]:
        """Return the conversation up to the end of that response."""
        with self._lock:
            if response_id not in self._texts:
                raise Refusal(
                    400,
                    f"previous_response_id is {shown(response_id)}, which is not stored for this "
                    f"API key: send the whole conversation as input",
                    "previous_response_not_found",
                    "previous_response_id",
                )
            self._texts.move_to_end(response_id)
            text = self._texts[response_id]
        return list(json.loads(text))
