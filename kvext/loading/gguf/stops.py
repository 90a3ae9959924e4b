"""Finds the tokens that end a reply, by llama.cpp's rules.

A file seldom lists them all, so most are known only by their spelling.
"""

from collections.abc import Callable, Sequence

_ENDS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
        *("<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]"),
        *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "[e~["),
        "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
    }
)
# A code model's padding, and the marks of a new repository or file, also end a reply. Each has a
# key of its own, and these spellings count only in a file without that key.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def stop_ids(tokens: Sequence[str], ids_named: Callable[[str], list[int]]) -> list[int]:
    """Return the ids that end a reply, starting with EOS.

    `ids_named("eos")` gives the id under the key `eos_token_id`, if there is one, and so on.
    """
    ids = [index for name in ("eos", "eot", "eom", *_CODE_ENDS) for index in ids_named(name)]
    spellings = _ENDS.union(*(ends for name, ends in _CODE_ENDS.items() if not ids_named(name)))
    ids += [index for index, token in enumerate(tokens) if token in spellings]
    if not tokens:
        return ids
    exceptions = _exceptions({tokens[index] for index in ids})
    return [index for index in dict.fromkeys(ids) if tokens[index] not in exceptions]


def _exceptions(ends: set[str]) -> set[str]:
    """Return the spellings that have another meaning in a vocabulary with these ends."""
    exceptions = set()
    # In gpt-oss, <|end|> only closes one message of a reply, such as its reasoning.
    if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
        exceptions.add("<|end|>")
    # In Gemma 4, </s> is HTML's tag.
    if ends & {"<|tool_response>", "<|plamo:eos|>"}:
        exceptions.add("</s>")
    return exceptions
