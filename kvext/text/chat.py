"""Turns a conversation into a prompt, and provides a parser for the reply.

Every way to chat with a model goes through `Chat.prompt`, so they all agree on the prompt.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvext.errors import InputError
from kvext.text import reply_readers, roles, tool_prompts
from kvext.text.chat_format import ChatFormat
from kvext.text.chat_template import ChatTemplate
from kvext.text.codec import Codec
from kvext.text.escaping import ControlTokenEscaper
from kvext.text.lengths import check_characters
from kvext.text.messages import Message, checked_messages, with_one_system_message
from kvext.text.reply_parser import ReplyParser
from kvext.text.toolbox import Toolbox

_RESERVED_VARIABLES = "messages", "tools", "add_generation_prompt"


@dataclass(frozen=True)
class ChatPrompt:
    """Holds a conversation's prompt, and what is needed to generate and parse its reply."""

    tokens: list[int]
    visible_special_tokens: frozenset[str]  # decoding must keep these, for the parser to see
    grammar: str | None  # the Lark grammar that the reply must follow, if it must be a tool call
    new_parser: Callable[[], ReplyParser]  # each reply needs a parser of its own


class Chat:
    """Builds the prompts of conversations from a model's chat templates."""

    def __init__(
        self,
        codec: Codec,
        templates: Mapping[str, str],
        named_tokens: Mapping[str, Any],
        bos: str = "",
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
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, bool] = {},
        add_generation_prompt: bool = True,
    ) -> ChatPrompt:
        """Check a conversation, and return its prompt. Most arguments are as in OpenAI's API.

        A control token that is spelt out in a message or a tool is encoded as ordinary text, so it
        cannot end a turn or forge one.

        `max_length` is the context's length in tokens. It serves only to refuse a huge text before
        it is encoded, so the caller must still check the number of tokens. `default_system` goes
        before a conversation that starts with no system message. `is_guided` says that the caller
        will hold the reply to a grammar of its own, such as a JSON schema. If the result has a
        `grammar`, that replaces the caller's, and stop strings must not apply.
        """
        toolbox = Toolbox(tools, tool_choice)
        if is_guided and toolbox.schemas and not toolbox.forces_call:
            raise InputError(
                "a format for the reply would rule out every tool call: "
                "set tool_choice, or leave out the format or the tools"
            )
        has_grammar = is_guided or toolbox.forces_call
        template_name = self._template_name(bool(toolbox.definitions))
        chat_format = self._formats.get(template_name)
        if chat_format is None:
            raise InputError("this model has no default chat template")
        template = chat_format.template
        escaper = self._escapers[template_name]
        variables = _variables(template, has_grammar, reasoning_effort, chat_template_kwargs)

        try:
            messages = _conversation(chat_format, messages, default_system)
            size = len(str(messages)) + len(str(toolbox.definitions))
            check_characters("the conversation", size, max_length)
            messages = escaper.escape_messages(messages)
            definitions = escaper.escape_tools(toolbox.definitions)
        except RecursionError:
            raise InputError("messages or tools are nested too deeply") from None
        messages = tool_prompts.fit_to_template(chat_format, messages, definitions)
        messages = roles.fit_system_messages(chat_format, messages, bool(definitions))
        text = template.render(messages, definitions or None, variables, add_generation_prompt)

        reader: reply_readers.Reader
        grammar = None
        visible = frozenset[str]()
        if toolbox.forces_call:
            text += chat_format.forced_call_prefill(text)
            grammar = toolbox.grammar()
            reader = reply_readers.forced_call
        elif is_guided:
            text += chat_format.guided_prefill(text)
            reader = reply_readers.plain
        else:
            visible = chat_format.visible_special_tokens(may_call_tools=bool(toolbox.schemas))
            reader = reply_readers.for_format(
                chat_format, toolbox, starts_in_reasoning=chat_format.ends_in_reasoning(text)
            )
        return ChatPrompt(
            tokens=escaper.encode(text),
            visible_special_tokens=visible,
            grammar=grammar,
            new_parser=functools.partial(ReplyParser, reader, parallel_tool_calls),
        )

    def _template_name(self, has_tools: bool) -> str:
        return "tool_use" if has_tools and "tool_use" in self.templates else "default"

    # A Tokenizer needs only the templates, so these two are built at the first prompt.
    @functools.cached_property
    def _formats(self) -> dict[str, ChatFormat]:
        return {name: ChatFormat(each, self._codec) for name, each in self.templates.items()}

    @functools.cached_property
    def _escapers(self) -> dict[str, ControlTokenEscaper]:
        return {
            name: ControlTokenEscaper(self._codec, each.turn_tokens(), each.markup_tokens())
            for name, each in self._formats.items()
        }


def _conversation(
    chat_format: ChatFormat, given: Any, default_system: Sequence[Message]
) -> list[Message]:
    """Check the messages, and return them normalised."""
    messages = checked_messages(given)
    if not messages:
        raise InputError("messages is empty")
    roles.check_roles(chat_format, messages)
    return with_one_system_message(messages, default_system)


def _variables(
    template: ChatTemplate, has_grammar: bool, effort: str | None, given: Mapping[str, bool]
) -> dict[str, Any]:
    """Return the template variables that the caller gave, and those that control reasoning."""
    for name, value in given.items():
        is_reserved = name in _RESERVED_VARIABLES or name in template.named_tokens
        if is_reserved or (value and name not in template.source):
            raise InputError(f"chat_template_kwargs holds {name!r:.60}, which cannot be set here")

    variables: dict[str, Any] = {}
    if has_grammar:
        if effort not in (None, "none") or given.get("enable_thinking"):
            raise InputError(
                "a reply that is held to a format or to a tool call can have no reasoning"
            )
        variables["enable_thinking"] = False
    if effort is not None:
        if "reasoning_effort" in template.source and effort != "none":
            variables["reasoning_effort"] = effort
        elif "enable_thinking" in template.source:
            variables["enable_thinking"] = effort != "none"
        else:
            raise InputError(
                f"reasoning_effort is {effort!r:.40}, but the chat template cannot set that"
            )
    return {**variables, **given}
