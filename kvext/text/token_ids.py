"""The ids that start, end and pad a sequence."""

from dataclasses import dataclass

from kvext.settings import Settings


@dataclass(frozen=True)
class TokenIds:
    bos: int | None
    eos: tuple[int, ...]
    pad: int | None

    @classmethod
    def read(cls, *settings: Settings) -> "TokenIds":
        """The first to name BOS or pad wins, and every stop id counts. Pad defaults to EOS."""
        bos, eos, pad = (
            [token for section in settings for token in section.ids(f"{name}_token_id")]
            for name in ("bos", "eos", "pad")
        )
        return cls(next(iter(bos), None), tuple(dict.fromkeys(eos)), next(iter(pad + eos), None))
