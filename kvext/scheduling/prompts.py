"""Turns a prompt, with any options of its own, into a job for a scheduler."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from kvext.cache.images import Images, check_images
from kvext.checks import (
    checked_items,
    checked_row_of_ids,
    checked_text,
)
from kvext.core import ModelCore
from kvext.errors import InputError
from kvext.options import Options
from kvext.search.job import Job
from kvext.search.randomness import RandomStream
from kvext.search.scoring import Scoring
from kvext.search.sequence import Sequence
from kvext.text.chat import ChatPrompt
from kvext.text.chat_images import ImageReader
from kvext.text.lengths import TextTooLongError, check_characters, encoded_within
from kvext.text.reply import Reply
from kvext.vision.vision import RequestImages

# What a prompt that is given as messages may say about them, under OpenAI's names.
CHAT_ARGUMENTS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
)


def ids_of(core: ModelCore, name: str, given: Any, starts_text: bool = True) -> list[int]:
    """Return the ids of a text, or check ids that are given.

    A text that starts a sequence gets BOS if the model's tokenizer adds one. It gets no second
    BOS if it spells one itself, as the output of a chat template does.
    """
    if not isinstance(given, str):
        checked_items(name, given, "text or ids")
        return checked_row_of_ids(name, given, core.vocab_size)
    check_characters(name, len(given), core.context_length)
    encode = partial(core.codec.encode, add_special=starts_text)
    ids = encoded_within(name, encode, checked_text(name, given), core.context_length)
    if starts_text and ids[1:2] == ids[:1] == core.codec.encode("", add_special=True)[:1]:
        del ids[:1]
    return checked_row_of_ids(name, ids, core.vocab_size)


def chat_prompt(
    core: ModelCore,
    options: Options,
    messages: Any,
    image_reader: ImageReader | None = None,
    /,
    **arguments: Any,
) -> tuple[ChatPrompt, Options]:
    """Return a conversation's prompt, and the options for its reply.

    The arguments are those of `Chat.prompt`. One that is None counts as absent.
    Without an `image_reader`, any images are encoded here, on the caller's thread.
    """
    grammar = options.grammar
    schema = json.loads(grammar.text) if grammar and grammar.kind == "json_schema" else None
    prompt = core.chat.prompt(
        messages,
        max_length=options.max_length,
        is_guided=grammar is not None,
        schema=schema if isinstance(schema, dict) else None,
        image_reader=image_reader or RequestImages(core.vision, options.adapter, options.salt),
        **{name: value for name, value in arguments.items() if value is not None},
    )
    if prompt.grammar is None:
        return prompt, options
    text = prompt.grammar(core.guidance_vocabulary)
    try:
        grammar = core.grammar("lark_grammar", text)
    except InputError as error:
        cause = str(error).partition("\n")[0].removeprefix("the lark_grammar is not valid: ")
        raise InputError(f"the parameters in tools are not valid: {cause}") from None
    return prompt, replace(options, grammar=replace(grammar, call_starts=prompt.call_starts))


def check_prompt(options: Options, tokens: list[int]) -> None:
    if not tokens:
        raise InputError("the prompt is empty")
    if len(tokens) >= options.max_length:
        raise TextTooLongError(
            f"the prompt has {len(tokens)} tokens, but must leave room for more "
            f"within max_length, which is {options.max_length}"
        )


def new_job(
    core: ModelCore,
    options: Options,
    tokens: list[int],
    index: int,
    chat: ChatPrompt | None = None,
    scores_prompt: bool = False,
    images: Images = (),
) -> Job:
    """Return a job that replies to those ids. `index` picks one of the seed's random streams."""
    check_prompt(options, tokens)
    rows = core.runtime.rows
    if images:
        check_images(images, tokens, core.runtime.architecture.hidden_size, rows.image_rule)
        if scores_prompt:
            raise InputError("cannot score a prompt that has images: their tokens have no ids")

    def create() -> Job:
        random = RandomStream.of_row(options.random_seed, index)
        job = Job(core, options, random, Sequence(rows))
        codec = core.codec if core.texts.has_codec else None
        reply = Reply(codec, tokens, options.max_new_tokens, options.stop, chat)
        job.begin_reply(tokens, reply, images)
        if scores_prompt and len(tokens) > 1:
            row = rows.fork(job.sequence.row)
            rows.truncate(row, 1)
            job.prompt_scoring = Scoring(row, tokens[1:], options.n_logprobs or 0)
            job.n_reused = 0
        return job

    return core.runtime.transactions.run(create)
