"""Encoding takes about 200 bytes for each character, so a text that cannot fit is refused first."""

from kvext.errors import InputError

MOST_CHARACTERS_A_TOKEN = 64  # on average


def check_characters(name: str, count: int, n_tokens: int, is_whole: bool = True) -> None:
    if count > (most := MOST_CHARACTERS_A_TOKEN * n_tokens):
        raise InputError(
            f"{name} has {count if is_whole else f'over {most}'} characters, but the limit for a "
            f"context of {n_tokens} tokens is {most}"
        )
