"""What each CUDA kernel's machine code must have, and the most that it may spend."""

import itertools
from typing import NamedTuple

LOAD_16, STORE_16 = r"LDG\S*\.128", r"STG\S*\.128"
COPY_16, COPY_8 = r"LDGSTS\S*\.128", r"LDGSTS\S*\.64"
PRODUCT = r"HMMA\.16816\.F32"
COMMIT = r"LDGDEPBAR"  # ends a group of asynchronous copies
WAIT_FOR_OLDER_COPIES = r"DEPBAR\.LE SB0, 0x[1-9]"  # leaves later groups in flight

MOST_BEFORE_KV = 500  # instructions up to the end of attention's first request for K and V


class Budget(NamedTuple):
    # An SM has 65536 registers, so a budget is what lets the stated threads run on it at once.
    registers: int
    instructions: tuple[str, ...] = ()  # that each instance must have
    is_hot: bool = False  # whether its loops must be free of integer division


STREAMS = (PRODUCT, COPY_16, WAIT_FOR_OLDER_COPIES)
BUDGETS = {
    "attend_on_tensor_cores": Budget(  # 8 blocks of 32
        255, (*STREAMS, r"LDSM\.16\.M88\.4", r"LDSM\.16\.MT88\.4"), is_hot=True
    ),
    "attend_plainly": Budget(168, (LOAD_16,), is_hot=True),  # 3 of 128
    "merge_splits": Budget(80, is_hot=True),  # 6 of 128
    "multiply_few": Budget(128, STREAMS, is_hot=True),  # 2 of 256
    "multiply_many": Budget(168, STREAMS, is_hot=True),  # 3 of 128
    "multiply_plainly": Budget(168, (LOAD_16,), is_hot=True),  # 1 of 384, or 2 of 192
    "choose": Budget(128, (r"ATOMS\.ADD",)),  # 1 of 512
    "norm": Budget(64, (LOAD_16, STORE_16), is_hot=True),  # 1 of 1024
    "list_splits": Budget(64),  # the same
    "move_ranges": Budget(80, (LOAD_16, STORE_16)),  # 6 of 128
    "stage_sources": Budget(80, (LOAD_16, STORE_16)),  # the same
    "delta_rule": Budget(168),  # 3 of 128
    "rope_append_wide": Budget(168),  # the same
    "rope_append": Budget(104),  # 4 of 128; only Blackwell's code takes over 72
    # 8 of 128 for the rest.
    "look_up": Budget(64, (LOAD_16, STORE_16)),
    "activate": Budget(64, (LOAD_16, STORE_16)),
    "append": Budget(64, (LOAD_16, STORE_16)),
    "add_to_stream": Budget(64),
    "add_up_slices": Budget(64),
    "sort_by_expert": Budget(64),
    "convolve": Budget(64),
    "route": Budget(64),
    "mix": Budget(64, (LOAD_16, STORE_16)),
    "note_writers": Budget(64),
    "find_routes": Budget(64),
}


class Format(NamedTuple):
    codes: str
    is_halved: bool = False  # whether its groups have 16 inputs
    has_offsets: bool = False

    def __str__(self):
        return self.codes + " in 16s" * self.is_halved + " with offsets" * self.has_offsets

    @property
    def budget(self):
        """The most instructions for 1024 weights and up to 8 tokens."""
        return 100 if self in (Format("int4"), Format("int8")) else 140


FORMATS = {Format("MXFP4")} | {
    Format(f"int{bits}", is_halved, has_offsets)
    for bits, is_halved, has_offsets in itertools.product(
        (4, 5, 6, 8), (False, True), (False, True)
    )
    if not (bits == 5 and is_halved)
}


def quantised_loops(kernel):
    """Yield the format of each loop of multiply_few, and its instructions for 1024 weights.

    Machine code has no names, so a loop's format is told from what it copies and multiplies.
    """
    for loop in kernel.loops:
        if not (n_blocks := kernel.count(PRODUCT, loop) // 4):
            continue
        n_groups = kernel.count("FFMA", loop) // (8 * n_blocks)
        # There are 4 copies of x, one for each bit of a code, and one of each group's float32
        # scales. Each group's 16-bit scales, and its offsets, take a copy of 8 bytes.
        bits = kernel.count(COPY_16, loop) - 4 - n_groups
        has_offsets = kernel.count(COPY_8, loop) > n_groups
        looks_up = kernel.count("PRMT", loop) >= 40 * n_blocks
        codes = "MXFP4" if looks_up else f"int{bits}"
        yield Format(codes, n_groups == 2, has_offsets), len(loop) / n_blocks
