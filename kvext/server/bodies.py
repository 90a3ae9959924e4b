"""The bodies of OpenAI's completions and chat completions."""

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
from kvext.text.guided_schemas import Schema, for_guidance

TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class TextPart(History):
    """One part of a message's content that is text."""

    type: Literal["text"]
    text: str


class ImageUrl(History):
    """An image, which `Chat.prompt` takes only as a data: URL. Its `detail` has no effect."""

    url: str

    def n_image_bytes(self) -> int:
        return len(self.url)


class ImagePart(History):
    """One part of a message's content that is an image."""

    type: Literal["image_url"]
    image_url: ImageUrl


_Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(History):
    """The function of an earlier tool call, with its arguments as JSON text."""

    name: ToolName
    arguments: str


class ToolCall(History):
    """A tool call in one of the assistant's earlier messages."""

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(History):
    """One message of a conversation. `Chat.prompt` checks that its fields suit its role."""

    unsupported = "audio", "function_call", "images", "partial", "prefix"

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_Part], string_as_part("text")] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(Fields):
    """A function that the model may call. Its `parameters` are a JSON schema."""

    name: ToolName
    description: str = ""
    parameters: Schema = {}
    strict: bool = False

    def as_tool(self) -> dict[str, Any]:
        # `model_dump` would fail on a deeply nested schema.
        function = {name: getattr(self, name) for name in Function.model_fields}
        return {"type": "function", "function": function}


class Tool(Fields):
    """An entry of `tools`."""

    type: Literal["function"]
    function: Function
    cache_control: Hint = None


class NamedFunction(Fields):
    """The function that a `tool_choice` names."""

    name: ToolName


class NamedTool(Fields):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Fields):
    """The schema in a `response_format`."""

    name: Hint = None
    description: Hint = None
    strict: bool = False
    definition: Schema = Field(default={}, alias="schema")

    def enforced(self, kind: str) -> Schema | None:
        """Return the schema that a format of that type holds the reply to, if any."""
        if kind == "json_schema":
            return for_guidance("the format's schema", self.definition, self.strict)
        return {"type": "object"} if kind == "json_object" else None


class ResponseFormat(Fields):
    """Says whether the reply is free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def enforced(self) -> Schema | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise InputError(
                "response_format must have a json_schema if, and only if, that is its type"
            )
        return (self.json_schema or JsonSchema()).enforced(self.type)


class StreamOptions(Fields):
    """Says what a stream sends besides the reply."""

    include_usage: bool = False
    include_obfuscation: Hint = None


class ChoicesBody(Body):
    """The fields that chats and completions share."""

    max_tokens: Count | None = None
    stop: StopStrings = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(ChoicesBody):
    """The body of `POST /v1/completions`."""

    prompt: Any
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1


class ChatBody(ChoicesBody):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    prediction: Hint = None
    store: Hint = None
    # These two are accepted only with values that need no feature which kvext lacks.
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
