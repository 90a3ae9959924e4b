"""What a request may hold. Any other field is refused, and null counts as absent."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvext.errors import shown
from kvext.server.refusals import Refusal
from kvext.settings import parse_object
from kvext.text.toolbox import TOOL_NAME_PATTERN

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
NumberOfBest = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(parse_object(body, "the body"))
        except ValidationError as error:
            # Of a union's complaints, the deepest is about the form that was meant.
            worst = max(error.errors(), key=lambda each: len(each["loc"]))
        keys = (str(key)[:60] for key in worst["loc"] if key != NamedTool.__name__)
        name = ".".join(key for key in keys if "[" not in key)  # the others name a union's forms
        if worst["type"] == "extra_forbidden":
            raise Refusal(400, f"kvext does not support {name}", "unsupported_parameter", name)
        if worst["type"] == "missing":
            raise Refusal(400, f"{name} is missing", "missing_required_parameter", name)
        raise Refusal(400, f"{name} is {shown(worst['input'])}: {worst['msg']}", None, name)


class Echoed(Fields):
    """Clients send our own replies back with notes of theirs, such as `parsed` or `index`."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Fields):
    type: Literal["text"]
    text: str


class CalledFunction(Echoed):
    name: ToolName
    arguments: str


class ToolCall(Echoed):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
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
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class NamedFunction(Fields):
    name: ToolName


class NamedTool(Fields):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # it is always held to
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Fields):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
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
    user: str = ""  # a label, which asks for nothing


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: NumberOfBest | None = None
    best_of: Literal[1] = 1


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: NumberOfBest = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, bool] = {}
    # Labels, and the values with which these fields ask for nothing.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []
