"""What it takes to undo the edits of one row."""

from kvext.cache.images import first_difference
from kvext.cache.row import Row, common_prefix


class RowSavepoint:
    """A row as it was before an edit.

    Nothing is copied, because a row's tokens are only ever extended or replaced, and the other
    values are only ever replaced. K/V that an edit drops is simply computed again.

    A compacted row is the exception, because its K/V depends on tokens that are gone. Just before
    an edit first drops or overwrites any of it, `Rows` shares it with a `backup` row.
    """

    def __init__(self, row: Row) -> None:
        self.row = row
        self.tokens = row.tokens
        self.n_tokens = len(row.tokens)
        self.embeddings = row.embeddings
        self.images = row.images
        self.gaps = row.gaps
        self.tree = row.tree
        self.n_before_tree = row.n_before_tree
        self.adapter = row.adapter
        self.resume_points = row.resume_points
        self.n_reused = row.n_reused
        self.n_cached = min(row.n_cached, self.n_before_tree)  # A draft needs no backup.
        self.backup: Row | None = None

    def n_unchanged(self) -> int:
        """Return how many leading tokens still have their saved ids, images and positions."""
        count = min(self.n_tokens, first_difference(self.images, self.row.images))
        if self.row.tokens is not self.tokens:
            count = min(count, common_prefix(self.row.tokens, self.tokens))
        if self.row.tree is not self.tree:
            count = min(count, self.n_before_tree, self.row.n_before_tree)
        moved = [index for index, _ in set(self.gaps) ^ set(self.row.gaps)]
        return min([count, *moved])
