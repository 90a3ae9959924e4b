"""Refuses a text that cannot fit in the context, before it is encoded.

Encoding takes about 200 bytes of memory for each character, so it is too late to count the tokens.
"""

from kvext.errors import InputError

MOST_CHARACTERS_A_TOKEN = 64  # as an average over the whole text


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
