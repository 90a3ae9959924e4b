"""Refuses a text that cannot fit in the context, before it is encoded.

Encoding takes about 200 bytes of memory for each character, so it is too late to count the tokens.
"""

from collections.abc import Callable

from kvext.errors import InputError

MOST_CHARACTERS_A_TOKEN = 64  # as an average over the whole text
_PIECE = 1 << 15  # characters
_MOST_TOKENS_A_CUT = 64  # how many more tokens a text can have for being cut in two


class TextTooLongError(InputError):
    """A text has more characters or more tokens than the context can hold."""


def check_characters(name: str, count: int, n_tokens: int, is_whole: bool = True) -> None:
    """Raise if `count` characters are too many for a context of `n_tokens` tokens.

    `is_whole` is false if the caller stopped reading early, so that the true count is unknown.
    """
    limit = MOST_CHARACTERS_A_TOKEN * n_tokens
    if count > limit:
        size = count if is_whole else f"over {limit}"
        raise TextTooLongError(
            f"{name} has {size} characters, but the limit for a context of {n_tokens} tokens "
            f"is {limit}"
        )


def encoded_within(
    name: str, encode: Callable[[str], list[int]], text: str, n_tokens: int
) -> list[int]:
    """Encode a text, unless it clearly has more tokens than a context of `n_tokens`.

    A long text is first counted piece by piece, so that refusing it costs no more than encoding
    one that fits. The caller must still check the exact number.
    """
    if len(text) > max(2 * _PIECE, 4 * n_tokens):
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(encode(text[start : start + _PIECE])) - _MOST_TOKENS_A_CUT
            if count > n_tokens:
                raise TextTooLongError(
                    f"{name} has over {count} tokens, but the context holds {n_tokens}"
                )
    return encode(text)
