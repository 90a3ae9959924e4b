"""Shows the progress of a long prefill, if standard error is a terminal."""

import sys
import threading

from tqdm import tqdm

from kvext.cache.images import Images
from kvext.generator import Generator, append_with_images

_QUIET_SECONDS = 1.0  # A prefill that is over sooner shows nothing.
_SECONDS_BETWEEN_LOOKS = 0.1


def prefill(generator: Generator, tokens: list[int], images: Images = ()) -> None:
    """Append the tokens, while another thread draws how many of them the model has computed.

    They go in one call. In several, a prompt that crosses the rope threshold would run twice.
    """

    def append() -> None:
        if images:
            append_with_images(generator, tokens, images)
        else:
            generator.append_tokens(tokens)

    if not sys.stderr.isatty():
        append()
        return
    runtime = generator.core.runtime
    n_before = runtime.stats().computed_tokens
    has_ended = threading.Event()

    def draw() -> None:
        bar = tqdm(
            desc="Prompt", total=len(tokens), unit="token", delay=_QUIET_SECONDS, leave=False
        )
        with bar:
            while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                bar.update(runtime.stats().computed_tokens - n_before - bar.n)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        append()
    finally:
        has_ended.set()
        drawer.join()
