"""The body of OpenAI's `/v1/responses`, and its input as a chat's messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvext.server.bodies import Function, JsonSchema, StreamOptions
from kvext.server.fields import (
    MOST_MESSAGES,
    Body,
    Fields,
    Hint,
    History,
    Items,
    Limit,
    ToolName,
    Tools,
    at_most_entries,
    string_as_part,
)
from kvext.server.turns import Part, Turns, image_part, text_part
from kvext.text.messages import Message


class TextPart(History):
    """One part of an item's text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Part:
        return text_part(self.text)


class ImagePart(History):
    """An image, which `Chat.prompt` takes only as a data: URL. Its `detail` has no effect."""

    unsupported = ("file_id",)

    type: Literal["input_image"]
    image_url: str

    def n_image_bytes(self) -> int:
        return len(self.image_url)

    def as_part(self) -> Part:
        return image_part(self.image_url)


Text = Annotated[Items[TextPart], string_as_part("input_text")]
_Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Content = Annotated[Items[_Part], string_as_part("input_text")]


def _joined(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class MessageItem(History):
    """An item that holds what one role said."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(History):
    """An item that holds what the model thought. Some clients keep only its summary."""

    type: Literal["reasoning"]
    content: Text = []
    summary: Text = []


class CallItem(History):
    """An item that holds an earlier tool call."""

    type: Literal["function_call"]
    call_id: str
    name: ToolName
    arguments: str


class CallOutputItem(History):
    """An item that holds a tool's result."""

    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message"}
    return item


def _string_as_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem
_Item = Annotated[Item, Field(discriminator="type"), BeforeValidator(_with_type)]


def as_messages(items: list[Item]) -> list[Message]:
    turns = Turns()
    for item in items:
        if isinstance(item, ReasoningItem):
            turns.add_reasoning(_joined(item.content or item.summary))
        elif isinstance(item, CallItem):
            turns.add_call(item.call_id, item.name, item.arguments)
        elif isinstance(item, CallOutputItem):
            turns.add_result(item.call_id, [part.as_part() for part in item.output])
        else:
            turns.add_content(item.role, [part.as_part() for part in item.content])
    return turns.messages


class FunctionTool(Function):
    """An entry of `tools`."""

    type: Literal["function"]


class NamedTool(Fields):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"]
    name: ToolName


class Format(JsonSchema):
    """Says whether the reply is free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Fields):
    """Says what form the reply's text has."""

    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    """Says how much the model reasons. The reasoning always comes back whole, with no summary."""

    effort: str | None = None
    summary: Hint = None
    generate_summary: Hint = None


class ResponsesBody(Body):
    """The body of `POST /v1/responses`."""

    input: Annotated[
        Items[_Item], Field(max_length=MOST_MESSAGES), BeforeValidator(_string_as_message)
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Limit | None = None
    # The discriminator makes a built-in tool be refused by its type, and not by one of its fields.
    tools: Tools[Annotated[FunctionTool, Field(discriminator="type")]] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = {}
    stream_options: StreamOptions = StreamOptions()
    metadata: Annotated[dict[str, str], at_most_entries(64)] = {}  # The response repeats it.
    client_metadata: Hint = None
    max_tool_calls: Hint = None  # It counts only the calls of built-in tools.
    # These are accepted only with values that need no feature which kvext lacks.
    background: Literal[False] = False
    include: Items[Literal["reasoning.encrypted_content"]] = []
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
