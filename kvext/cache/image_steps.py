"""What a row's images mean for a step: where it may end, and its inputs, positions and keys."""

import numpy as np

from kvext.cache.images import cut_by, overlapping
from kvext.cache.row import Row
from kvext.cache.step import Grid, Step


def end_of_run(row: Row, start: int, end: int) -> int:
    """Return where a run of the row's tokens from `start` should end, if it has room up to `end`.

    Tokens that see each other must run together. So the run stops before such an image. If it
    starts at the image, it takes all of it instead.
    """
    span = cut_by(row.images, end)
    if span is None or not span.rule.is_bidirectional:
        return end
    return span.start if span.start > start else span.end


def add_images(step: Step, row: Row, start: int, end: int) -> None:
    """Describe the images of the step's last segment: the row's tokens from `start` to `end`."""
    to_step = len(step.tokens) - end  # An index in the row plus this is an index in the step.
    for span in overlapping(row.images, start, end):
        indices = range(max(start, span.start), min(end, span.end))
        first = indices.start + to_step
        first_cell = span.offset + indices.start - span.start
        cells = range(first_cell, first_cell + len(indices))
        vectors = np.asarray(span.image.vectors)[cells.start : cells.stop]
        step.embeddings.update(enumerate(vectors, first))
        if span.rule.is_bidirectional:
            step.image_ends |= {index + to_step: span.end for index in indices[:-1]}
        if span.n_columns:
            step.grids.append(Grid(first, cells, span.n_columns))
    if row.images[0].n_columns:
        step.positions[start + to_step :] = _positions_with_grids(row, start, end)


def _positions_with_grids(row: Row, start: int, end: int) -> list[int]:
    """Return the positions of the tokens from `start` to `end`, in a row whose images are grids."""
    indices = np.arange(start, end)
    positions = np.array(row.positions(start, end))
    for span in overlapping(row.images, 0, end):
        # The position stands still within the image, and moves on by `n_positions` at its end.
        n_before = indices - span.start
        is_after = n_before >= span.size
        positions -= np.where(is_after, span.size - span.n_positions, np.maximum(n_before, 0))
    return list(positions.tolist())
