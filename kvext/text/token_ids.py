"""The ids that start, end and pad a sequence."""

from dataclasses import dataclass

from kvext.settings import Settings


@dataclass(frozen=True)
class TokenIds:
    """A model's BOS, end-of-sequence and padding ids, from all of its configuration files."""

    bos: int | None
    eos: tuple[int, ...]
    pad: int | None

    @classmethod
    def read(cls, *settings: Settings) -> "TokenIds":
        """Merge the ids in several files' settings.

        For BOS and padding, the first file that names one wins. Every end-of-sequence id counts.
        Padding defaults to the first of those.
        """

        def named(key: str) -> list[int]:
            return [token for each in settings for token in each.ids(key)]

        bos = named("bos_token_id")
        eos = named("eos_token_id")
        pad = named("pad_token_id") or eos
        return cls(
            bos=bos[0] if bos else None,
            eos=tuple(dict.fromkeys(eos)),
            pad=pad[0] if pad else None,
        )
