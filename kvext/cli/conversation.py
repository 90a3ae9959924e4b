"""A generator that follows whatever prompt it is given, computing only what has changed."""

import re
import secrets
from collections.abc import Iterator

from kvext.cache.planner import common_prefix
from kvext.errors import InputError
from kvext.generator import Generator
from kvext.tokenizer import Tokenizer

Message = dict[str, str]


def encode_chat(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """A special token spelt out in a message stays text, so it cannot end a turn or forge one."""
    codec = tokenizer._codec
    special = re.compile("|".join(map(re.escape, sorted(codec.special, key=len, reverse=True))))
    if not codec.special or not any(special.search(message["content"]) for message in messages):
        return list(tokenizer.encode(tokenizer.apply_chat_template(messages)))

    mark = secrets.token_hex(16)  # breaks up the spelling while the template's own are found

    def hidden(text: str) -> str:
        return special.sub(lambda match: mark.join(match[0]), text)

    prompt = tokenizer.apply_chat_template(
        [m | {"content": hidden(m["content"])} for m in messages]
    )
    ids = []
    for index, part in enumerate(re.split(f"({special.pattern})", prompt)):
        ids += (
            [codec.special[part]] if index % 2 else codec.encode_literally(part.replace(mark, ""))
        )
    return ids


def reply(
    generator: Generator, tokenizer: Tokenizer, prompt: list[int], max_new_tokens: int
) -> Iterator[str]:
    """Rewind to where the sequence and the prompt part, append the rest, and stream the answer."""
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= (limit := generator._options.max_length):
        raise InputError(f"the prompt has {len(prompt)} tokens, but the context holds {limit}")
    n_kept = common_prefix(generator.get_sequence(0).tolist(), prompt)
    generator.rewind_to(n_kept)
    if n_kept < len(prompt):
        generator.append_tokens(prompt[n_kept:])
    return generator.stream(max_new_tokens)
