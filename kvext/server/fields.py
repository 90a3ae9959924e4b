"""Parses a request's JSON body into typed fields, in bounded time and memory."""

import re
import string
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from kvext.errors import InputError, shown
from kvext.server.refusals import Refusal
from kvext.settings import parse_object
from kvext.text.toolbox import TOOL_NAME

MOST_BODY_BYTES = 4 << 20  # not counting its images
MOST_NODES = 100_000  # how many objects, lists and keys a body may have in all
MOST_MESSAGES = 10_000
_MOST_BIASES = 4096
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BASE64_CHARACTERS = (string.ascii_letters + string.digits + "+/=").encode()

T = TypeVar("T")
# Without `fail_fast`, pydantic builds an error for each bad item, which can take gigabytes.
Items = Annotated[list[T], Field(fail_fast=True)]
Tools = Annotated[Items[T], Field(max_length=128)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[Count, Field(ge=1)]
ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
Hint = Any  # a field that only hints or labels, so that any value gives the same answer


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopStrings = Annotated[
    Items[Annotated[str, Field(max_length=256)]], Field(max_length=32), BeforeValidator(_as_list)
]


def string_as_part(kind: str) -> BeforeValidator:
    """Return a validator that lets a string stand for a list of one text part of that type."""
    return BeforeValidator(
        lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value
    )


class Fields(BaseModel):
    """A JSON object of a request, with strict types. Null counts as absent.

    A field that is not listed is refused, since it might ask for something that kvext does not do.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        for name in given:
            if cls.refuses(name):
                raise PydanticCustomError("unsupported", "{name}", {"name": ascii(name)[1:-1][:60]})
        return given

    @classmethod
    def refuses(cls, name: str) -> bool:
        return all(name != (field.alias or own) for own, field in cls.model_fields.items())

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Parse a request's body, or raise a Refusal that names the field at fault."""
        if len(body) > MOST_BODY_BYTES:
            # Parsing stops all other threads, so what cannot be an image is measured before it.
            _check_size(len(body.translate(None, _BASE64_CHARACTERS)))
            _check_size(len(_JSON_STRING.sub(b"", body)))
        _check_nodes(body)
        values = parse_object(body, "the body")
        try:
            parsed = cls.model_validate(values)
        except ValidationError as error:
            raise _refusal(values, error) from None
        if len(body) > MOST_BODY_BYTES:
            _check_size(len(body) - parsed.n_image_bytes())
        return parsed

    def n_image_bytes(self) -> int:
        """Return the size of the images' files in this object and in those that it holds."""
        total = 0
        for _, value in self:
            items = value if isinstance(value, list) else [value]
            total += sum(item.n_image_bytes() for item in items if isinstance(item, Fields))
        return total


class History(Fields):
    """A part of the conversation so far, on which clients keep notes of their own."""

    unsupported: ClassVar[tuple[str, ...]] = ()  # the other fields that are more than notes

    @classmethod
    def refuses(cls, name: str) -> bool:
        return name in cls.unsupported


def at_most_entries(limit: int) -> BeforeValidator:
    """Return a validator of a dict's size. pydantic would check that only after every entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > limit:
            raise ValueError(f"it has {len(value)} entries, but the limit is {limit}")
        return value

    return BeforeValidator(check)


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class Body(Fields):
    """The fields that all the routes which generate have in common."""

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Probability | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0)] | None = None
    logit_bias: Annotated[dict[_TokenId, _Bias], at_most_entries(_MOST_BIASES)] = {}
    ignore_eos: bool = False
    cache_salt: str = ""
    cache_control: Hint = None
    metadata: Hint = None
    prompt_cache_key: Hint = None
    prompt_cache_options: Hint = None
    prompt_cache_retention: Hint = None
    safety_identifier: Hint = None
    service_tier: Hint = None
    user: Hint = None


def _check_size(n_bytes: int) -> None:
    if n_bytes > MOST_BODY_BYTES:
        raise Refusal(
            413, f"without its images, the body is over the limit of {MOST_BODY_BYTES} bytes"
        )


def _check_nodes(body: bytes) -> None:
    """Refuse a body of countless empty objects, which takes 30 times its size once parsed."""

    def n_nodes(text: bytes) -> int:
        return sum(map(text.count, b"{[:"))

    if n_nodes(body) > MOST_NODES and n_nodes(_JSON_STRING.sub(b"", body)) > MOST_NODES:
        raise InputError(f"the body is over the limit of {MOST_NODES} objects, lists and keys")


def _refusal(values: dict[str, Any], error: ValidationError) -> Refusal:
    # A union reports an error for each of its members. The deepest is about the one that was meant.
    deepest = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
    path = _path(values, deepest["loc"])
    if deepest["type"] == "unsupported":
        name = ".".join([*path, deepest["msg"]])
        return Refusal(400, f"kvext does not support {name}", "unsupported_parameter", name)
    if deepest["type"] == "missing":
        name = ".".join([*path, str(deepest["loc"][-1])])
        return Refusal(400, f"{name} is missing", "missing_required_parameter", name)
    name = ".".join(path)
    return Refusal(400, f"{name} is {shown(deepest['input'])}: {deepest['msg']:.300}", None, name)


def _path(value: Any, location: tuple[int | str, ...]) -> list[str]:
    """Return the keys that lead to an error. Its location also names the members of unions."""
    path = []
    for depth, key in enumerate(location, 1):
        if isinstance(value, dict):
            # A member of a tagged union is named by its type, which may also be one of its keys.
            is_tag = key == value.get("type") and not isinstance(value.get(key), dict)
            is_tag &= depth < len(location)
            is_key = value.get(key) is not None and not is_tag
        else:
            is_key = isinstance(value, list) and isinstance(key, int)
        if is_key:
            path.append(str(key)[:60])
            value = value[key]
    return path
