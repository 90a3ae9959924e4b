"""What it takes to undo the edits of one row."""

from kvext.cache.row import Row


class RowSavepoint:
    """A row as it was before an edit. Nothing is copied, because a row's tokens are only ever
    extended or replaced, and the other values are only ever replaced."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.tokens = row.tokens
        self.n_tokens = len(row.tokens)
        self.embeddings = row.embeddings
        self.gaps = row.gaps
        self.adapter = row.adapter
        self.resume_points = row.resume_points
        self.n_reused = row.n_reused
