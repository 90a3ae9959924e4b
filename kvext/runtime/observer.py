"""What a caller may see of a forward pass besides its logits."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from kvext.nn.layers.context import OnQueries


class Observer(NamedTuple):
    """Holds functions that one pass calls. They must copy what they keep of its buffers."""

    # It gets the final normed states of all the pass's tokens, [n_tokens, hidden_size].
    on_states: Callable[[Tensor], None] | None = None
    # Each attention layer calls it, so the pass is not replayed from a recording.
    on_queries: OnQueries | None = None


UNOBSERVED = Observer()
