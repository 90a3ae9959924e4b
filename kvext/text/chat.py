"""Turns a conversation into a prompt, and provides a parser for the reply.

Every way to chat with a model goes through `Chat.prompt`, so they all agree on the prompt.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvext.cache.images import Images
from kvext.checks import checked_flag
from kvext.errors import InputError
from kvext.text import reply_grammars, reply_readers, roles, template_variables, tool_prompts
from kvext.text.chat_format import ChatFormat
from kvext.text.chat_images import GivenImage, ImageMarks, ImageReader, encoded_with_images
from kvext.text.chat_template import ChatTemplate
from kvext.text.codec import Codec
from kvext.text.escaping import ControlTokenEscaper
from kvext.text.guided_schemas import Schema
from kvext.text.image_syntax import ImageSyntax
from kvext.text.lengths import check_characters, encoded_within
from kvext.text.messages import Message, checked_messages, with_one_system_message
from kvext.text.reply_parser import ReplyParser
from kvext.text.toolbox import Toolbox


@dataclass(frozen=True)
class ChatPrompt:
    """Holds a conversation's prompt, and what is needed to generate and parse its reply."""

    tokens: list[int]
    images: Images  # the spans of vectors that stand in place of some of those tokens
    visible_special_tokens: frozenset[str]  # decoding must keep these, for the parser to see
    # If the reply needs a grammar of the chat's own, this writes it for llguidance's vocabulary.
    grammar: Callable[[Any], str] | None
    new_parser: Callable[[], ReplyParser]  # each reply needs a parser of its own
    call_starts: tuple[int, ...]  # the ids that open a call, if that grammar also allows content


class Chat:
    """Builds the prompts of conversations from a model's chat templates."""

    def __init__(
        self,
        codec: Codec,
        templates: Mapping[str, str],
        named_tokens: Mapping[str, Any],
        bos: str = "",
        image_syntax: ImageSyntax | None = None,
    ) -> None:
        """Take the templates' sources by name, and variables for them such as `bos_token`.

        Most models have only a "default" template. Some add one named "tool_use". If `bos` is
        given, each prompt starts with that token, whether or not the template writes it.
        """
        self.named_tokens = named_tokens
        self.templates = {
            name: ChatTemplate(source, named_tokens, bos)
            for name, source in templates.items()
            if source
        }
        self._codec = codec
        self._image_syntax = image_syntax

    def template(self, has_tools: bool) -> ChatTemplate | None:
        """Return the template for a conversation with or without tools, if the model has one."""
        return self.templates.get(self._template_name(has_tools))

    def prompt(
        self,
        messages: Any,
        *,
        max_length: int,
        default_system: Sequence[Message] = (),
        tools: Any = (),
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        is_guided: bool = False,
        schema: Schema | None = None,
        reasoning_effort: str | None = None,
        is_effort_a_hint: bool = False,
        chat_template_kwargs: Mapping[str, Any] = {},
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        image_reader: ImageReader | None = None,
    ) -> ChatPrompt:
        """Check a conversation, and return its prompt. Most arguments are as in OpenAI's API.

        A control token that is spelt out in a message or a tool is encoded as ordinary text, so it
        cannot end a turn or forge one.

        `max_length` is the context's length in tokens. It serves only to refuse a huge text before
        it is encoded, so the caller must still check the number of tokens. `default_system` goes
        before a conversation that starts with no system message. `is_guided` says that the caller
        has a grammar for the reply's content, and `schema` is given if that is a JSON schema. If
        the result has a `grammar`, that replaces the caller's. `image_reader` encodes any images,
        once all else has been checked.
        """
        toolbox = Toolbox(tools, tool_choice)
        checked_flag("parallel_tool_calls", parallel_tool_calls)
        checked_flag("continue_final_message", continue_final_message)
        template_name = self._template_name(bool(toolbox.definitions))
        chat_format = self._formats.get(template_name)
        if chat_format is None:
            raise InputError("this model has no default chat template")
        escaper = self._escapers[template_name]
        given = template_variables.checked_variables(chat_format, chat_template_kwargs)
        asks_for_reasoning = template_variables.asks_for_reasoning(reasoning_effort, given)
        variables = template_variables.for_effort(chat_format, reasoning_effort, is_effort_a_hint)

        is_constrained = is_guided or toolbox.forces_call
        may_choose = is_guided and bool(toolbox.schemas) and not toolbox.forces_call
        # A reply that has no choice between calls and content reasons only if it is asked to.
        may_reason = may_choose if asks_for_reasoning is None else asks_for_reasoning
        may_reason &= chat_format.has_reasoning
        if is_constrained and not may_reason:
            variables["enable_thinking"] = False
        if is_guided and schema is None and not toolbox.forces_call and (may_choose or may_reason):
            raise InputError("only a JSON schema can guide a reply that may call tools or reason")

        marks = ImageMarks()
        try:
            messages = _conversation(chat_format, messages, default_system, marks)
            size = len(str(messages)) + len(str(toolbox.definitions)) + len(str(given))
            check_characters("the conversation", size, max_length)
            messages = escaper.escape_messages(messages)
            definitions = escaper.escape(toolbox.definitions)
        except RecursionError:
            raise InputError("messages or tools are nested too deeply") from None
        variables |= escaper.escape(given)
        begun = _begun_reply(messages[-1], is_constrained) if continue_final_message else None
        messages = tool_prompts.fit_to_template(chat_format, messages, definitions)
        messages = roles.fit_system_messages(chat_format, messages, bool(definitions))
        images: list[GivenImage] = []
        if marks.images:
            if image_reader is None:
                raise InputError(
                    f"{marks.images[0].name} is an image, which ids alone cannot hold: "
                    f"use Model.chat, or the model's processor"
                )
            syntax = image_reader.syntax
            takes_parts = chat_format.writes_image_tag(syntax.tag)
            messages, images = marks.for_template(messages, syntax, takes_parts)
        template = chat_format.template
        if begun is None:
            text = template.render(messages, definitions or None, variables, add_generation_prompt)
        else:
            text = template.render_unfinished(messages, definitions or None, variables, "content")

        reader: reply_readers.Reader
        grammar: Callable[[Any], str] | None = None
        visible = chat_format.visible_special_tokens(may_call_tools=bool(toolbox.schemas))
        if begun is not None:
            reader = reply_readers.for_begun_reply(chat_format, toolbox, begun)
        elif is_constrained and not (may_choose or may_reason):
            # The reply can be only one thing, so any tags before its JSON go into the prompt.
            visible = frozenset()
            if toolbox.forces_call:
                text += chat_format.forced_call_prefill(text)
                grammar = functools.partial(reply_grammars.forced_call, toolbox.guided_schemas())
                reader = reply_readers.forced_call
            else:
                text += chat_format.guided_prefill(text)
                reader = reply_readers.plain
        else:
            if is_constrained and not may_reason:
                text += chat_format.end_of_open_reasoning(text)
            in_reasoning = chat_format.ends_in_reasoning(text)
            reader = reply_readers.for_format(chat_format, toolbox, in_reasoning, is_constrained)
            if is_constrained:
                grammar = reply_grammars.WholeReply(
                    chat_format,
                    self._codec,
                    tools=toolbox.guided_schemas(),
                    content=None if toolbox.forces_call else schema,
                    allows_many_calls=parallel_tool_calls and not toolbox.forces_call,
                    may_reason=may_reason,
                    starts_in_reasoning=in_reasoning,
                ).grammar
        encode = functools.partial(
            encoded_within, "the conversation", escaper.encode, n_tokens=max_length
        )
        if image_reader and images:
            tokens, spans = encoded_with_images(
                self._codec, encode, text, images, image_reader, max_length
            )
        else:
            tokens, spans = encode(text), ()
        return ChatPrompt(
            tokens=tokens,
            images=spans,
            visible_special_tokens=visible,
            grammar=grammar,
            new_parser=functools.partial(ReplyParser, reader, parallel_tool_calls),
            call_starts=chat_format.call_starts() if may_choose else (),
        )

    def _template_name(self, has_tools: bool) -> str:
        return "tool_use" if has_tools and "tool_use" in self.templates else "default"

    # A Tokenizer needs only the templates, so these two are built at the first prompt.
    @functools.cached_property
    def _formats(self) -> dict[str, ChatFormat]:
        return {name: ChatFormat(each, self._codec) for name, each in self.templates.items()}

    @functools.cached_property
    def _escapers(self) -> dict[str, ControlTokenEscaper]:
        for_images = self._image_syntax.spellings if self._image_syntax else frozenset()
        return {
            name: ControlTokenEscaper(
                self._codec, each.turn_tokens() | for_images, each.markup_tokens() | for_images
            )
            for name, each in self._formats.items()
        }


def _conversation(
    chat_format: ChatFormat, given: Any, default_system: Sequence[Message], marks: ImageMarks
) -> list[Message]:
    """Check the messages, and return them normalised."""
    messages = checked_messages(given, marks)
    if not messages:
        raise InputError("messages is empty")
    roles.check_roles(chat_format, messages)
    return with_one_system_message(messages, default_system)


def _begun_reply(last: Message, is_constrained: bool) -> str:
    """Return the text from which the reply goes on."""
    if last["role"] != "assistant" or "tool_calls" in last:
        raise InputError("to be continued, the last message must be the assistant's, with no calls")
    if is_constrained:
        raise InputError("a last message cannot be continued under a format or a forced call")
    return str(last["content"])
