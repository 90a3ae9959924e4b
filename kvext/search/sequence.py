"""One row as its user sees it."""

import bisect
from array import array
from collections.abc import Iterable
from typing import Any, Self

from kvext.cache import tree_edits
from kvext.cache.images import Images, cut_by
from kvext.cache.rows import Rows
from kvext.cache.tree import Tree
from kvext.record import Record, UndoLog
from kvext.runtime.logits import RowLogits
from kvext.search.draft_logits import DraftLogits
from kvext.search.kept_states import KeptStates
from kvext.search.ngrams import NgramIndex
from kvext.search.token_counts import TokenCounts

EMBEDDING = -1  # stands in the visible tokens for an appended embedding
APPENDED = -1  # stands in the history for a token that the model did not generate


class Sequence(Record):
    """Holds a row's visible tokens, padding included, and how each came about.

    The *real* tokens are those that are not padding. `row` holds them for the model. After them
    it may hold a draft: a tree of guessed tokens, whose K/V and logits were computed ahead of need.
    """

    growing = "tokens", "padding", "history", "history_indices"

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.row = rows.new()
        self.tokens = array("i")
        self.padding: list[int] = []  # ascending indices into `tokens`
        # For each real token that it ever had: the id if it was generated, or else APPENDED.
        # A grammar must know this even of tokens that a slide or a compaction has dropped.
        self.history = array("i")
        self.history_indices = array("i")  # for each real token that it still has
        # The lengths of the history at which a grammar starts: where it was set, then each turn.
        self.grammar_starts: tuple[int, ...] = (0,)
        self.last_pass = range(0)  # the visible tokens that the model was last given
        self.ended_by: int | None = None  # the stop id that was sampled
        self.is_full = False  # whether generation has reached max_length
        # The rest follows from the tokens, and is kept only to save time.
        self.logits: RowLogits | None = None  # those that follow the last real token
        self.draft: DraftLogits | None = None  # from the last real token on
        self.ngram_indexes: dict[int, NgramIndex] = {}  # by the size of their n-grams
        self.seen_counts: TokenCounts | None = None
        self.generated_counts: TokenCounts | None = None
        self.kept_states: KeptStates | None = None  # from the last append, if it was short

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def n_real(self) -> int:
        return len(self.history_indices)

    @property
    def extent(self) -> int:
        """The position that the next real token will have."""
        return self.row.position(len(self.history_indices))

    @property
    def stop_reason(self) -> str | None:
        if self.ended_by is not None:
            return "eos"
        return "length" if self.is_full else None

    def room(self, max_length: int) -> int:
        """Return how many more tokens fit. After a compaction, positions can run out first."""
        return min(max_length - len(self.tokens), self._rows.n_positions - self.extent)

    def is_padding(self, index: int) -> bool:
        return self.n_real_before(index) == self.n_real_before(index + 1)

    def n_real_before(self, index: int) -> int:
        return index - bisect.bisect_left(self.padding, index)

    def last_real_index(self) -> int:
        if not self.padding:
            return len(self.tokens) - 1
        return bisect.bisect_left(range(len(self) + 1), self.n_real, key=self.n_real_before) - 1

    def ngram_index(self, size: int) -> NgramIndex:
        """Return the index of the real tokens' n-grams of that size, brought up to date."""
        index = self.ngram_indexes.get(size) or NgramIndex.empty(size)
        index = index.updated(self.row.tokens, self.n_real)
        self.ngram_indexes = self.ngram_indexes | {size: index}
        return index

    def fork(self, keeps_draft: bool = False) -> Self:
        twin = self.copy()
        twin.row = self._rows.fork(self.row)
        if not keeps_draft:
            twin.drop_draft()
        return twin

    def log_undo(self, log: UndoLog) -> None:
        super().log_undo(log)
        log.append((Rows.restore, self._rows, self._rows.savepoint(self.row)))

    def set_logits(self, logits: RowLogits) -> None:
        """Keep the logits that follow the last real token, which is then the last pass."""
        index = self.last_real_index()
        self.last_pass = range(index, index + 1)
        self.logits = logits

    def logits_from_draft(self) -> RowLogits | None:
        """Return the logits that follow the last real token, if a draft has computed them.

        If the draft has led across the rope threshold, also take over its K/V in the long regime.
        """
        if self.draft is None:
            return None
        long_row = self.draft.long_row
        if long_row and long_row.regime != self.row.regime:
            rows = self._rows
            source = rows.fork(long_row)
            tree_edits.follow(rows, source, self.row.tokens[source.n_before_tree : self.n_real])
            self.set_tree(source.tree or Tree.chain([]))
            rows.share_prefix(self.row, source, source.n_cached)
        return self.draft.logits

    def set_tree(self, tree: Tree) -> None:
        """Put a draft's tokens on the row, for the next pass to compute."""
        tree_edits.set_tree(self._rows, self.row, tree)

    def drop_draft(self) -> None:
        self.draft = None
        if self.row.tree:
            self._rows.truncate(self.row, self.n_real)

    def pause(self) -> None:
        """Give up all pages. The K/V is computed again when it is next needed."""
        self.drop_draft()
        self._rows.pause(self.row)

    def forget_logits(self) -> None:
        self.logits = None
        self.drop_draft()

    def add_generated(self, token: int) -> None:
        """Add a sampled token. If the draft had guessed it, the row has it already."""
        self.logits = None
        if not self._follow_draft([token]):
            self.row.tokens.append(token)
        self.tokens.append(token)
        self.history_indices.append(len(self.history))
        self.history.append(token)

    def append(self, tokens: list[int], images: Images = ()) -> None:
        """Append tokens. The model gets the images, but the user still sees their placeholders."""
        if tokens:
            self._append(tokens, tokens, images)

    def append_embeddings(self, vectors: dict[int, Any]) -> None:
        """Append vectors, each under the negative id that `Rows.embedding_ids` gave out for it."""
        self.drop_draft()
        self.row.embeddings = self.row.embeddings | dict(enumerate(vectors.values(), self.n_real))
        self._append(list(vectors), [EMBEDDING] * len(vectors))

    def pad(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.padding.append(len(self.tokens))
            self.tokens.append(token)

    def restart_grammar(self) -> None:
        """Have a grammar start at the next token, and ignore all earlier ones."""
        self.grammar_starts = (len(self.history),)

    def truncate(self, length: int) -> None:
        self.drop_draft()
        if length < len(self):
            n_real = self.n_real_before(length)
            if n_real < self.n_real:
                self.logits = None
                self._rows.truncate(self.row, n_real)
            self.padding = self.padding[: length - n_real]
            self.tokens = self.tokens[:length]
            self.last_pass = range(0)
            self._truncate_history(n_real)
        self._reopen()

    def compact(self, kept: list[int]) -> None:
        """Keep the tokens at those ascending indices, with their positions and K/V."""
        self.drop_draft()
        real = self._real_indices(kept)
        self._rows.compact(self.row, real)
        n_through_last = real[-1] + 1 if real else 0
        if n_through_last < self.n_real:
            self.logits = None
            self._truncate_history(n_through_last)
        self._select(kept, real)

    def slide(self, n_first: int, n_last: int) -> None:
        """Keep that many tokens at each end, as if there had been none between them.

        An image that would lose its start goes altogether.
        """
        self.forget_logits()
        n_first = min(n_first, len(self))
        resume = max(n_first, len(self) - n_last)
        n_real = self.n_real_before(resume)
        if resume > n_first and (span := cut_by(self.row.images, n_real)):
            resume += span.end - n_real
        kept = [*range(n_first), *range(resume, len(self))]
        real = self._real_indices(kept)
        self._rows.renumber(self.row, real)
        self._select(kept, real)

    def _append(self, ids: list[int], visible: list[int], images: Images = ()) -> None:
        self.logits = None
        if images:
            self.drop_draft()
        n_before = self.n_real
        n_drafted = self._follow_draft(ids)
        if n_drafted < len(ids):
            self._rows.extend(self.row, ids[n_drafted:], images)
        # A later rewind is likely to go to either end of a turn. A single token counts as no turn,
        # or a caller who appends a reply token by token would push out the useful points.
        if len(ids) > 1:
            self.row.add_resume_point(n_before - 1)
            self.row.add_resume_point(n_before + len(ids) - 1)
        self.tokens.extend(visible)
        self.history_indices.extend(range(len(self.history), len(self.history) + len(visible)))
        self.history.extend([APPENDED] * len(visible))
        self._reopen()

    def _follow_draft(self, tokens: list[int]) -> int:
        """Go along the draft with new tokens, and return how many of them the row now has."""
        self.draft = self.draft and self.draft.after(tokens)
        return tree_edits.follow(self._rows, self.row, tokens) if self.row.tree else 0

    def _reopen(self) -> None:
        self.ended_by = None
        self.is_full = False

    def _truncate_history(self, n_real: int) -> None:
        self.history_indices = self.history_indices[:n_real]
        length = self.history_indices[-1] + 1 if n_real else 0
        self.history = self.history[:length]
        first, *turns = self.grammar_starts
        self.grammar_starts = min(first, length), *(start for start in turns if start <= length)
        self.ngram_indexes = {n: index.truncated(n_real) for n, index in self.ngram_indexes.items()}
        self.seen_counts = self.generated_counts = None

    def _real_indices(self, indices: list[int]) -> list[int]:
        """Translate indices into `tokens` to indices into the row, and leave out padding."""
        padding = set(self.padding)
        return [self.n_real_before(index) for index in indices if index not in padding]

    def _select(self, kept: list[int], real: list[int]) -> None:
        padding = set(self.padding)
        self.padding = [new for new, index in enumerate(kept) if index in padding]
        self.tokens = array("i", [self.tokens[index] for index in kept])
        self.history_indices = array("i", [self.history_indices[index] for index in real])
        self.last_pass = range(0)
        self.ngram_indexes = {}
        self.seen_counts = self.generated_counts = None
        self._reopen()
