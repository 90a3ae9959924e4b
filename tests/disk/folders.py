"""What the tests of the cache on disk share."""

import sqlite3
import threading
from contextlib import closing, contextmanager

from kvext.disk.folder import Folder
from tests.checkpoints import assert_close, new_generator, random_tokens, tiny

PROMPT = random_tokens(200)
N_LEFT = len(PROMPT) % 16  # the tokens after its last full page, which always run


def ask(model, tokens=PROMPT, **options):
    """Return the logits that follow the tokens, and how many tokens were computed for them."""
    before = model.cache_stats().computed_tokens
    with new_generator(model, tokens, **options) as generator:
        return generator.get_logits()[0, 0], model.cache_stats().computed_tokens - before


def n_computed(cache_dir, tokens=PROMPT, checkpoint=None, **arguments):
    """Return how many tokens a new model computes for right logits. Its pages are then written."""
    checkpoint = checkpoint or tiny("llama")
    model = checkpoint.load(cache_dir=cache_dir, **arguments)
    logits, count = ask(model, tokens)
    assert_close(logits, checkpoint.logits(tokens))
    model.flush_cache()
    return count


def page_files(cache_dir):
    return sorted(cache_dir.glob("kvext-cache/pages-*.safetensors"))


def catalog_of(cache_dir):
    return cache_dir / "kvext-cache" / "catalog.sqlite"


def query(cache_dir, statement):
    with closing(sqlite3.connect(catalog_of(cache_dir), isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def size_of(cache_dir):
    return sum(path.stat().st_size for path in cache_dir.rglob("*") if path.is_file())


@contextmanager
def stalled_disk(monkeypatch):
    """Hold up every write until the block ends."""
    may_write, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *given: may_write.wait() and write(*given))
    try:
        yield
    finally:
        may_write.set()
