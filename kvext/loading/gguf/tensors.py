"""Reads the tensors of a GGUF model."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvext.errors import import_extra
from kvext.loading.gguf.blocks import KEPT
from kvext.loading.gguf.header import Entry, Header
from kvext.loading.source import Source
from kvext.ops.quantized import QuantizedWeight, Weight

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPERT = re.compile(r"(.+_exps)\.(\d+)\.(weight|bias)")
_ROWS_AT_ONCE = 1024  # bounds the scratch memory of widening


class GgufTensors:
    """A GGUF model's tensors, by their names in its files.

    One expert's part of `NAME_exps.weight` has the name `NAME_exps.INDEX.weight`.
    """

    def __init__(
        self,
        source: Source,
        header: Header,
        restore: Callable[[str, Weight], Weight] = lambda name, weight: weight,
    ) -> None:
        """Take a function, `restore`, that undoes whatever the converter did to a tensor."""
        self._source = source
        self._header = header
        self._restore = restore

    def __contains__(self, name: object) -> bool:
        return self._entry(str(name)) is not None

    def __getitem__(self, name: str) -> Weight:
        if (entry := self._entry(name)) is None:
            raise KeyError(name)
        return self._restore(name, self._read(name, entry))

    def warn_of_widening(self) -> None:
        others = [e for e in self._header.tensors.values() if e.kind not in {*KEPT, *_FLOATS}]
        if others:
            stored = sum(entry.n_bytes for entry in others)
            widened = sum(2 * math.prod(entry.shape) for entry in others)
            kinds = ", ".join(sorted({entry.kind for entry in others}))
            warnings.warn(
                f"{self._source.name} has tensors of {kinds}, "
                f"which kvext widens to float16: their {stored / 1e6:.1f} MB become "
                f"{widened / 1e6:.1f} MB. Files of {', '.join(KEPT)} stay quantised",
                stacklevel=2,
            )

    def _entry(self, name: str) -> Entry | None:
        if not (match := _EXPERT.fullmatch(name)):
            return self._header.tensors.get(name)
        whole = self._header.tensors.get(f"{match[1]}.{match[3]}")
        index = int(match[2])
        if whole is None or len(whole.shape) < 2 or index >= whole.shape[0]:
            return None
        return replace(whole.rows(index, 1), shape=whole.shape[1:])

    def _read(self, name: str, entry: Entry) -> Weight:
        # Each tensor has its own mapping, so that the file's pages leave memory along with it.
        path = self._source.file(entry.file)
        if entry.offset + entry.n_bytes > path.stat().st_size:
            raise self._source.damaged(entry.file, f"{name} lies past its end")
        mapped = np.memmap(path, np.uint8, "c", entry.offset, entry.n_bytes)
        raw = torch.from_numpy(np.array(mapped) if entry.offset % 4 else mapped)
        if entry.kind in _FLOATS:
            return raw.view(_FLOATS[entry.kind]).view(entry.shape)
        rows = raw.view(math.prod(entry.shape[:-1]), -1)
        if entry.kind in KEPT and len(entry.shape) == 2:
            kind, decode = KEPT[entry.kind]
            return QuantizedWeight(kind, entry.shape[1], (rows,), decode)
        return self._widened(name, entry, rows).view(entry.shape)

    def _widened(self, name: str, entry: Entry, rows: Tensor) -> Tensor:
        library = import_extra("gguf", "gguf")
        kind = library.GGMLQuantizationType[entry.kind]
        wide = torch.empty(len(rows), entry.shape[-1], dtype=torch.float16, device="cpu")
        for target, part in zip(wide.split(_ROWS_AT_ONCE), rows.split(_ROWS_AT_ONCE), strict=True):
            try:
                with np.errstate(all="ignore"):
                    target.copy_(torch.from_numpy(library.dequantize(part.numpy(), kind)))
            except NotImplementedError:
                raise self._header.metadata.error(
                    f"{name} is {entry.kind}, which kvext cannot read"
                ) from None
        return wide
