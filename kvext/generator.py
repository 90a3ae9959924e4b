"""The Generator, which validates its arguments and delegates to a search."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvext import joint_calls
from kvext.adapters import Adapters
from kvext.arguments import with_guidance, with_speculation
from kvext.cache.images import CAUSAL, Images, Span, check_images
from kvext.checks import (
    INT32_MAX,
    checked_choice,
    checked_flag,
    checked_floats,
    checked_ids,
    checked_int,
    checked_items,
    checked_row_of_ids,
)
from kvext.errors import InputError, TerminatedError, shown
from kvext.model import Model, core_of
from kvext.multimodal import NamedTensors, encoded_images
from kvext.params import GeneratorParams, options_for
from kvext.saving import atomic_file, generators
from kvext.search import joint
from kvext.search.padding import Padded
from kvext.search.search import Extension, Search
from kvext.search.trees import checked_parents
from kvext.settings import Settings
from kvext.text.reply import Reply
from kvext.text.reply_scanner import Part
from kvext.text.stop_strings import checked_stop
from kvext.vision.vision import RequestImages

T = TypeVar("T")
G = TypeVar("G", bound="Generator")


class Generator:
    """Holds rows of tokens that can be appended to, extended by the model and rewound.

    After any mix of those, a row's logits are those of a fresh forward pass over its tokens.
    A call that raises leaves the generator as it was.
    """

    def __init__(self, model: Model, params: GeneratorParams) -> None:
        self.core = core = core_of(model)
        options = options_for(core, params)
        # It is None once the generator is closed.
        self.search: Search | None = core.runtime.transactions.run(lambda: Search(core, options))

    def append_tokens(self, tokens: Any, row: int | None = None, *, padded: bool = True) -> None:
        """Add token ids to every row, or literally to one, and run the model on them.

        With `padded=False`, each row has its own list, of any length, and no id is padding.
        """
        size = self.core.vocab_size
        if checked_flag("padded", padded) or row is not None:
            ids = checked_ids("tokens", tokens, size)
            _append(self, lambda search: search.extend_padded(ids, row), row)
            return
        n_rows = _open(self).options.batch_size
        given = itertools.islice(checked_items("tokens", tokens, "a list of rows"), n_rows + 1)
        rows = [checked_row_of_ids(f"tokens[{i}]", each, size) for i, each in enumerate(given)]
        if len(rows) != n_rows or not any(rows):
            raise InputError(
                f"tokens is {shown(tokens)}, but must hold a list of ids for each of the "
                f"{n_rows} rows, and at least one id"
            )
        _append(self, lambda search: search.extend([Padded([], each, []) for each in rows], None))

    def append_embeddings(self, rows: Any, row: int | None = None) -> None:
        """Add [n, hidden_size] vectors in place of tokens' embeddings. Each shows as the id -1."""
        vectors = checked_floats("rows", rows)
        width = self.core.runtime.architecture.hidden_size
        if vectors.ndim != 2 or vectors.shape[1] != width or not vectors.size:
            raise InputError(
                f"rows has shape {list(vectors.shape)}, but must be [n, {width}], n > 0"
            )
        if not np.isfinite(vectors).all():
            raise InputError("rows holds NaN or infinity, but must be finite")
        if self.core.runtime.rows.image_rule != CAUSAL:
            warnings.warn(
                "append_embeddings treats its rows as text, which in this model gives wrong "
                "logits for an image's rows: give an image to set_inputs instead",
                stacklevel=2,
            )
        _append(self, lambda search: search.extend_with_embeddings(vectors, row), row)

    def set_inputs(self, inputs: NamedTensors, row: int | None = None) -> None:
        """Add a prompt that the model's processor has made, with its images, and run the model."""
        images = encoded_images(self.core, _open(self).options, inputs)
        if images:
            append_with_images(self, inputs["input_ids"], images, row)
        else:
            self.append_tokens(inputs["input_ids"], row)

    def generate_next_token(self) -> None:
        """Give each row one more token. An end-of-sequence token ends its row, and is not kept."""
        joint_calls.edit([self], joint.step)

    def rewind_to(self, length: int, row: int | None = None) -> None:
        """Keep the first `length` tokens and release the pages behind them."""
        _edit(self, lambda search: search.truncate(length, row), row)

    def stream(
        self, max_new_tokens: int | None = None, stop: str | Iterable[str] | None = ()
    ) -> Iterator[str]:
        """Generate, and yield the text as it comes, up to but without the first stop string."""
        options = _open(self).options
        n_rows = options.n_rows * options.num_beams
        if n_rows > 1:
            raise InputError(f"stream needs one row and one beam, but there are {n_rows}")
        limit = INT32_MAX
        if max_new_tokens is not None:
            limit = checked_int("max_new_tokens", max_new_tokens)
        prompt = _call(self, lambda search: search.jobs[0].sequence.tokens[:])
        return _texts(self, Reply(self.core.codec, prompt, limit, checked_stop(stop)))

    def fork(self) -> Self:
        """Return an independent generator in the same state. They share pages until one writes."""
        return _around(type(self), _call(self, Search.fork))

    def score(self, tokens: Any, row: int | None = None) -> NDArray[np.float32]:
        """Return the log-probability that each token would have if they followed the row."""
        ids = checked_row_of_ids("tokens", tokens, self.core.vocab_size)
        return _call(self, lambda search: search.score(ids, row))

    def compact(self, keep_index: Any, row: int | None = None) -> None:
        """Keep only the tokens at those ascending indices, with their positions and K/V."""
        _edit(self, lambda search: search.compact(keep_index, row), row)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to go on from here. The file is replaced atomically."""
        save_with_notes(self, path, {})

    @classmethod
    def load(cls, model: Model, path: str | os.PathLike[str]) -> Self:
        """Return the generator that was saved there, with the same model at the same precision."""
        search, _ = generators.load(core_of(model), path)
        return _around(cls, search)

    def get_logits(self) -> NDArray[np.float32]:
        """Return the raw logits that follow each row's last token: [n_rows, 1, vocab_size]."""
        return _call(self, Search.logits)[:, None]

    def get_tree_logits(
        self, tokens: Any, parents: Any, *, row: int | None = None
    ) -> NDArray[np.float32]:
        """Return the raw logits that follow each node of a tree of drafts: [n_nodes, vocab_size].

        `parents[i]` is the index of an earlier node, or -1 for the row's last token. The row keeps
        the nodes' K/V, so that appends and steps that go along a branch do not compute it again.
        """
        ids = checked_row_of_ids("tokens", tokens, self.core.vocab_size)
        checked = checked_parents(parents, len(ids))
        return _edit(self, lambda search: search.tree_logits(ids, checked, row), row)

    def set_logits(self, logits: Any) -> None:
        """Have the next step sample from these logits. Any edit discards them."""
        values = checked_floats("logits", logits)
        _call(self, lambda search: search.set_logits(values))

    def get_output(self, name: str) -> NDArray[np.float32]:
        """Return an output for each token of the last forward pass.

        "logits" is [n_rows, n_tokens, vocab_size].
        "hidden_states" is the final normed states, [n_rows, n_tokens, hidden_size].
        """
        hidden = checked_choice("name", name, ("logits", "hidden_states")) != "logits"
        return _call(self, lambda search: search.last_pass_outputs(hidden))

    def get_attention(self, n_queries: int = 1, row: int | None = None) -> NDArray[np.float32]:
        """Return the mean weights that the row's last `n_queries` tokens put on each of its tokens.

        The shape is [n_attention_layers, n_heads, length], with zeros for padding.
        """
        return _call(self, lambda search: search.attention(n_queries, row))

    def get_sequence(self, index: int) -> NDArray[np.int32]:
        """Return a copy of a sequence. Each prompt has `num_return_sequences`, best beam first."""
        return _call(self, lambda search: search.sequence(index))

    def get_next_tokens(self) -> NDArray[np.int32]:
        """Return the token that each row has just sampled or, after any other edit, its last."""
        return _call(self, Search.next_tokens)

    def token_count(self, row: int | None = None) -> int:
        """Return the length of that row or of the longest, padding included."""
        return _call(self, lambda search: search.length(row))

    def is_done(self) -> bool:
        """Return whether every row has stopped generating. An edit reopens a row."""
        return _call(self, Search.is_done)

    def stop_reason(self, row: int = 0) -> str | None:
        """Return None, "eos", "length", "stop" or "cancelled"."""
        return _call(self, lambda search: search.stop_reason(row))

    def set_search_options(self, **options: Any) -> None:
        """Change the named options from the next step on. The number of rows cannot change."""

        def change(search: Search) -> None:
            new = self.core.with_search_options(search.options, options)
            search.set_options(new, reseeds="random_seed" in options)

        _edit(self, change)

    def set_guidance(
        self, type: str | None, data: str | dict[str, Any] = "", enable_ff_tokens: bool = False
    ) -> None:
        """Act as `GeneratorParams.set_guidance`, from the next token on. None ends the grammar."""

        def change(search: Search) -> None:
            kind = "" if type is None else type
            new = with_guidance(self.core, search.options, kind, data, enable_ff_tokens)
            search.set_options(new, restarts_grammar=True)

        _edit(self, change)

    def set_active_adapter(self, adapters: Adapters | None, name: str | None) -> None:
        """Run all tokens, earlier ones too, with that adapter. The name None is the base model."""
        adapter = self.core.adapter(adapters, name)

        def change(search: Search) -> None:
            for_images = {
                each.encoder_fingerprint if each else ""
                for each in (adapter, search.options.adapter)
            }
            if len(for_images) > 1 and _spans(search):
                raise InputError(
                    f"cannot switch to the adapter {shown(name)}: it would encode this generator's "
                    f"images differently, so rewind to before them first"
                )
            search.set_options(replace(search.options, adapter=adapter))

        _edit(self, change)

    def set_runtime_option(self, key: str, value: str) -> None:
        """Cancel from any thread with ("terminate_session", "1"), or resume with "0"."""
        checked_choice("key", key, ("terminate_session",))
        _open(self).termination.is_set = checked_choice(key, value, ("0", "1")) == "1"

    def snapshot_state(self) -> None:
        """Do nothing, since every earlier state can be rewound to."""
        _open(self)

    def reset(self) -> None:
        """Become as new, random state included."""
        self._replace_search(lambda: Search(self.core, _open(self).options))

    def close(self) -> None:
        """Release the pages now, not at garbage collection. Only `close` may be called again."""
        self._replace_search(lambda: None)

    def __reduce__(self) -> NoReturn:
        self.core.runtime.__reduce__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _replace_search(self, make: Callable[[], Search | None]) -> None:
        def swap() -> Search | None:
            old = self.search
            self.search = make()
            return old

        old = self.core.runtime.transactions.run(swap, owners=[self])
        if old:
            old.discard()


def append_with_images(
    generator: Generator, tokens: Any, images: Images, row: int | None = None
) -> None:
    """Add one list of ids, with images in place of some, and run the model. No id is padding."""
    runtime = generator.core.runtime
    ids = checked_row_of_ids("tokens", tokens, generator.core.vocab_size, lowest=-INT32_MAX)
    if not ids:
        raise InputError("tokens is empty, but must hold at least one id")
    check_images(images, ids, runtime.architecture.hidden_size, runtime.rows.image_rule)
    _append(generator, lambda search: search.extend_with_images(ids, images, row), row)


def _texts(generator: Generator, reply: Reply) -> Iterator[str]:
    for parts in stream_parts(generator, reply):
        yield "".join(part.text for part in parts)


def stream_parts(generator: Generator, reply: Reply) -> Iterator[list[Part]]:
    """Generate into the reply until it or the generator's one row ends, and yield what is new."""

    def advance(search: Search) -> bool:
        """Take one step, and return whether the stream goes on."""
        if not search.has_finished():
            joint.step([search])
            if search.stop_reason(0) != "eos":
                reply.add(search.next_tokens().item())
        if not (search.has_finished() or reply.stop_reason):
            return True
        reply.finish(may_go_on=not search.has_finished())
        search.stream_stop = reply.stop_reason or search.stream_stop
        return False

    goes_on = not reply.stop_reason
    while goes_on:
        try:
            goes_on = _edit(generator, advance)
        except TerminatedError:
            reply.finish(may_go_on=True)
            goes_on = False
        parts = reply.take_parts()
        if parts:
            yield parts


def image_reader(generator: Generator) -> RequestImages:
    """Return what encodes a chat's images for this generator, with its adapter."""
    options = _open(generator).options
    return RequestImages(generator.core.vision, options.adapter, options.salt)


def images_in(generator: Generator) -> list[Span]:
    """Return the spans of all the images that the generator holds."""
    return _call(generator, _spans)


def _spans(search: Search) -> list[Span]:
    sequences = [each for job in search.jobs for each in (*job.live_sequences(), *job.results())]
    return [span for sequence in dict.fromkeys(sequences) for span in sequence.row.images]


def set_speculation(generator: Generator, changes: dict[str, Any]) -> None:
    """Change the named speculative options from the next step on."""

    def change(search: Search) -> None:
        search.set_options(with_speculation(generator.core, search.options, changes))

    _edit(generator, change)


def save_with_notes(
    generator: Generator, path: str | os.PathLike[str], notes: dict[str, Any]
) -> None:
    with atomic_file.replacing(path) as file:
        _call(generator, lambda search: generators.write(file, search, notes))


def load_with_notes(model: Model, path: str | os.PathLike[str]) -> tuple[Generator, Settings]:
    search, notes = generators.load(core_of(model), path)
    return _around(Generator, search), notes


def _around(kind: type[G], search: Search) -> G:
    """Return a generator of that class for a search that exists already."""
    generator = kind.__new__(kind)
    generator.core = search.core
    generator.search = search
    return generator


def _call(generator: Generator, work: Callable[[Search], T]) -> T:
    """Call `work` on the generator's search, in a transaction."""
    transactions = generator.core.runtime.transactions
    return transactions.run(lambda: work(_open(generator)), owners=[generator])


def _edit(generator: Generator, work: Callable[[Search], T], row: int | None = None) -> T:
    """Act as `_call`, but put back that row, or all rows, if `work` raises."""
    return joint_calls.edit([generator], lambda searches: work(searches[0]), row)


def _append(
    generator: Generator, extend: Callable[[Search], list[Extension]], row: int | None = None
) -> None:
    """Have `extend` add tokens to that row or to all rows, and run the model on them."""
    joint_calls.edit([generator], lambda searches: joint.append(searches, extend), row)


def _open(generator: Generator) -> Search:
    search = generator.search
    if search is None:
        raise InputError("this generator is closed")
    return search
