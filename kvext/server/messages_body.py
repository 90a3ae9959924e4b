"""The body of Anthropic's `/v1/messages`, and its conversation as a chat's messages."""

import itertools
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from kvext.errors import InputError
from kvext.server.fields import (
    MOST_MESSAGES,
    Body,
    Count,
    Fields,
    Hint,
    History,
    Items,
    Limit,
    StopStrings,
    ToolName,
    Tools,
    string_as_part,
)
from kvext.server.turns import Part, Turns, image_part, text_part
from kvext.text.guided_schemas import Schema
from kvext.text.messages import Message

# Claude Code starts its system prompt with a line that labels the request. The label differs each
# time, so with it no prefix would ever be found in the cache.
_BILLING_LABEL = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(History):
    """A block of text."""

    type: Literal["text"]
    text: str

    def as_part(self) -> Part:
        return text_part(self.text)


class ImageSource(History):
    """An image's file. Its own header decides how it is read, and not its `media_type`."""

    type: Literal["base64"]
    data: str

    def n_image_bytes(self) -> int:
        return len(self.data)


class ImageBlock(History):
    """A block that holds an image."""

    type: Literal["image"]
    source: ImageSource

    def as_part(self) -> Part:
        return image_part(f"data:;base64,{self.source.data}")


Text = Annotated[Items[TextBlock], string_as_part("text")]
_ResultBlock = Annotated[TextBlock | ImageBlock, Field(discriminator="type")]


class ThinkingBlock(History):
    """A block that holds what the model thought."""

    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(History):
    """A block that holds an earlier tool call."""

    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any]


class ToolResultBlock(History):
    """A block that holds a tool's result."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultBlock], string_as_part("text")] = []
    is_error: bool = False

    def as_parts(self) -> list[Part]:
        parts = [block.as_part() for block in self.content]
        if not self.is_error:
            return parts
        if parts and "text" in parts[0]:
            return [text_part(f"Error: {parts[0]['text']}"), *parts[1:]]
        return [text_part("Error: "), *parts]


Block = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_ROLE_OF_BLOCK = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Turn(History):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Block, Field(discriminator="type")]], string_as_part("text")]


class Tool(Fields):
    """An entry of `tools`."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Schema
    strict: bool = False
    cache_control: Hint = None
    eager_input_streaming: Hint = None

    def as_tool(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "strict": self.strict}
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class ToolChoice(Fields):
    """Says whether the reply may, or must, call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def for_openai(self) -> Any:
        if self.type == "tool":
            if self.name is None:
                raise InputError("tool_choice.name is missing")
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    """Says whether the model may reason, and roughly for how long."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Fields):
    """A schema for the reply's text."""

    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(Fields):
    """Says what form the reply has, and how much effort goes into its reasoning."""

    format: Format | None = None
    effort: str | None = None


class ContextEdit(Fields):
    """An edit of the conversation. kvext takes only the one that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Fields):
    """Says how the server should edit the conversation."""

    edits: Items[ContextEdit] = []


class CountBody(Body):
    """The body of `POST /v1/messages/count_tokens`."""

    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MOST_MESSAGES)]
    system: Text = []
    tools: Tools[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}
    inference_geo: Hint = None
    speed: Hint = None

    def as_messages(self) -> list[Message]:
        turns = Turns()
        system = _BILLING_LABEL.sub("", "\n".join(block.text for block in self.system))
        if system:
            turns.add_content("system", [text_part(system)])
        # Neighbouring entries of one role count as one turn.
        for role, entries in itertools.groupby(self.messages, key=lambda turn: turn.role):
            _add_turn(turns, role, [block for entry in entries for block in entry.content])
        return turns.messages


class MessagesBody(CountBody):
    """The body of `POST /v1/messages`."""

    max_tokens: Limit
    stop_sequences: StopStrings = []


def _add_turn(turns: Turns, role: str, blocks: list[Block]) -> None:
    parts = []
    for block in blocks:
        if _ROLE_OF_BLOCK.get(block.type, role) != role:
            raise InputError(
                f"messages holds a {block.type} block with the role {role}, "
                f"but its role must be {_ROLE_OF_BLOCK[block.type]}"
            )
        if isinstance(block, TextBlock | ImageBlock):
            parts.append(block.as_part())
        elif isinstance(block, ThinkingBlock):
            turns.add_reasoning(block.thinking)
        elif isinstance(block, ToolUseBlock):
            turns.add_call(block.id, block.name, block.input)
        else:
            turns.add_result(block.tool_use_id, block.as_parts())
    if parts or not blocks:
        turns.add_content(role, parts)
