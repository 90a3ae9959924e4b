"""The JSON bodies of requests. A field that is not listed is refused; null counts as absent."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvext.errors import shown
from kvext.server.refusals import Refusal
from kvext.settings import parse_object
from kvext.text.toolbox import TOOL_NAME

Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _refusal(error: ValidationError) -> Refusal:
    # A union reports an error for each of its members. The deepest is about the one that was meant.
    deepest = max(error.errors(), key=lambda each: len(each["loc"]))
    # A location also names the union's member, as "NamedTool" or "literal[...]". Leave those out.
    keys = [str(key)[:60] for key in deepest["loc"]]
    name = ".".join(key for key in keys if key != NamedTool.__name__ and "[" not in key)
    if deepest["type"] == "extra_forbidden":
        return Refusal(400, f"kvext does not support {name}", "unsupported_parameter", name)
    if deepest["type"] == "missing":
        return Refusal(400, f"{name} is missing", "missing_required_parameter", name)
    return Refusal(400, f"{name} is {shown(deepest['input'])}: {deepest['msg']}", None, name)


class Fields(BaseModel):
    """A JSON object of a request, with strict types and no unknown fields."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Parse a request's body, or raise a Refusal that names the field at fault."""
        try:
            return cls.model_validate(parse_object(body, "the body"))
        except ValidationError as error:
            raise _refusal(error) from None


class Echoed(Fields):
    """A part of our own reply that a client sends back, perhaps with extra keys such as `index`."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Fields):
    """One part of a message's content."""

    type: Literal["text"]
    text: str


class CalledFunction(Echoed):
    """The function of an earlier tool call, with its arguments as JSON text."""

    name: ToolName
    arguments: str


class ToolCall(Echoed):
    """A tool call in one of the assistant's earlier messages."""

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    """One message of a conversation. `Chat.prompt` checks that its fields suit its role."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_as_text_parts)] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    # Clients add these two to a reply. They only repeat its content, so no template sees them.
    annotations: list[Any] = Field([], exclude=True)
    parsed: Any = Field(None, exclude=True)


class Function(Fields):
    """A function that the model may call. Its `parameters` are a JSON schema."""

    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    """An entry of `tools`."""

    type: Literal["function"]
    function: Function


class NamedFunction(Fields):
    """The function that a `tool_choice` names."""

    name: ToolName


class NamedTool(Fields):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Fields):
    """The schema in a `response_format`."""

    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is enforced whatever this says
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    """Says whether the reply is free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    """Says what a stream sends besides the reply."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Fields):
    """The fields that chats and completions share."""

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]], BeforeValidator(_as_list), Field(max_length=32)
    ] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # a label, which changes nothing


class CompletionBody(Body):
    """The body of `POST /v1/completions`."""

    prompt: Any
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1


class ChatBody(Body):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, bool] = {}
    # These three are labels, which change nothing.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    # These three are accepted only with values that need no feature which kvext lacks.
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []
