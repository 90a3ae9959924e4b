"""The syntax in which each family of models writes tool calls."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # the schema of each tool's arguments, by the tool's name

# A reader raises one of these if its text is not in its form.
_MALFORMED = ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError
_GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    """A tool call as a model writes it, which is without an id."""

    name: str
    arguments: dict[str, Any]


def _read_json(text: str, schemas: Schemas) -> list[Call]:
    """Read JSON objects, or lists of them, which may be separated by semicolons."""
    items = []
    while text := text.lstrip("; \n"):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        items += value if isinstance(value, list) else [value]
        text = text[end:]
    calls = []
    for item in items:
        arguments = item.get("arguments", item.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        calls.append(Call(item["name"], arguments))
    return calls


def _read_xml(text: str, schemas: Schemas) -> list[Call]:
    """Read `<function=name><parameter=key>value</parameter></function>`."""
    calls = []
    for name, inside in re.findall(r"<function=(.*?)>(.*?)</function>", text, re.DOTALL):
        properties = schemas[name].get("properties", {})
        pairs = re.findall(r"<parameter=(.*?)>\n?(.*?)\n?</parameter>", inside, re.DOTALL)
        arguments = {key: _xml_value(value, properties.get(key, {})) for key, value in pairs}
        calls.append(Call(name, arguments))
    return calls


def _xml_value(text: str, schema: Mapping[str, Any]) -> Any:
    """Parse a value. It has no quotes, so only its schema tells the string "1" from the number."""
    if _is_string(text, schema):
        return text
    with contextlib.suppress(*_MALFORMED):
        return json.loads(text)
    with contextlib.suppress(*_MALFORMED):
        return _python_literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _is_string(text: str, schema: Mapping[str, Any]) -> bool:
    types = [str(option.get("type")) for option in schema.get("anyOf", [schema])]
    if text in ("null", "None") and any("null" in each for each in types):
        return False
    return text in schema.get("enum", ()) or any("string" in each for each in types)


def _read_mistral(text: str, schemas: Schemas) -> list[Call]:
    """Read `name[ARGS]{...}`, which may have `[CALL_ID]id` after the name."""
    calls = []
    for written in text.split("[TOOL_CALLS]"):
        head, _, arguments = written.partition("[ARGS]")
        name = head.partition("[CALL_ID]")[0].strip()
        calls.append(Call(name, json.loads(arguments)))
    return calls


def _read_python(text: str, schemas: Schemas) -> list[Call]:
    """Read `name(key=value)`, or a list of such calls. The text is parsed, and never run."""
    tree: Any = ast.parse(text.strip(), mode="eval").body
    nodes: list[Any] = tree.elts if isinstance(tree, ast.List) else [tree]
    calls = []
    for node in nodes:
        if node.args:
            raise ValueError("an argument has no name")
        arguments = {keyword.arg: _python_literal(keyword.value) for keyword in node.keywords}
        calls.append(Call(ast.unparse(node.func), arguments))
    return calls


class _JsonConstants(ast.NodeTransformer):
    """Accepts JSON's `true`, `false` and `null` in a Python literal."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _python_literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


def _read_gemma(text: str, schemas: Schemas) -> list[Call]:
    """Read `call:name{key:value}`, by converting it to JSON.

    Keys have no quotes, and a string stands unescaped between two special tokens.
    """
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    as_json = ""
    for index, part in enumerate((brace + rest).split(_GEMMA_QUOTE)):
        if index % 2:  # every second part is inside quotes
            as_json += json.dumps(part)
        else:
            with_quoted_keys = re.sub(r"([{,])\s*([^{}\[\],:]+?)\s*:", r'\1"\2":', part)
            as_json += with_quoted_keys.replace(":None", ":null")
    return [Call(name, json.loads(as_json))]


def _as_json(call: Call) -> str:
    return json.dumps(call._asdict(), ensure_ascii=False)


def _write_json_list(calls: list[Call]) -> str:
    return f"[{', '.join(map(_as_json, calls))}]"


def _write_tagged_json(calls: list[Call]) -> str:
    return "\n" + "\n</tool_call>\n<tool_call>\n".join(map(_as_json, calls)) + "\n"


def _as_python(call: Call) -> str:
    keywords = (
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items()
    )
    return f"{call.name}({', '.join(keywords)})"


def _write_python_list(calls: list[Call]) -> str:
    return f"[{', '.join(map(_as_python, calls))}]"


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """One syntax for tool calls: the tags around them, and how to read and write what is inside."""

    clues: tuple[str, ...]  # a template that contains any of these uses this form
    opening: str  # if it is empty, a call is the whole reply
    closing: str = ""  # if it is empty, calls run to the end of the reply
    inner_tags: tuple[str, ...] = ()  # other special tokens that `read` must see
    read: Callable[[str, Schemas], list[Call]] = _read_json
    write: Callable[[list[Call]], str] = _write_json_list  # for a template that leaves calls out
    json_prefix: str = ""  # what the model writes before a call, if it writes calls as JSON

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        """Return the calls between the tags, or an empty list unless all of `text` is calls.

        JSON is tried first, because any model may write that in place of its own form.
        """
        for read in _read_json, self.read:
            with contextlib.suppress(*_MALFORMED):
                calls = read(text, schemas)
                json.dumps(calls, allow_nan=False)  # raises for NaN, and Python's sets and bytes
                if all(call.name in schemas and isinstance(call.arguments, dict) for call in calls):
                    return calls
        return []


# Qwen2.5, Qwen3, SmolLM3 and Granite 4 use this form. A model that has none is asked to use it.
TAGGED = CallForm(
    clues=("<tool_call>",),
    opening="<tool_call>",
    closing="</tool_call>",
    write=_write_tagged_json,
    json_prefix="<tool_call>\n",
)
HARMONY = CallForm(  # gpt-oss
    clues=("<|channel|>",),
    opening="<|message|>",
    closing="<|end|>",
    inner_tags=("<|channel|>", "<|constrain|>"),
)
PHI = CallForm(
    clues=("<|/tool|>",),
    opening="<|tool_call|>",
    closing="<|/tool_call|>",
    json_prefix="<|tool_call|>[",
)
_QWEN_3_5 = CallForm(
    clues=("<function=",), opening="<tool_call>", closing="</tool_call>", read=_read_xml
)
_GRANITE_3 = CallForm(
    clues=("<|tool_call|>",), opening="<|tool_call|>", json_prefix="<|tool_call|>["
)
_GEMMA_4 = CallForm(
    clues=("<|tool_call>",),
    opening="<|tool_call>",
    closing="<tool_call|>",
    inner_tags=(_GEMMA_QUOTE,),
    read=_read_gemma,
)
_NEWER_MISTRAL = CallForm(
    clues=("[ARGS]",),
    opening="[TOOL_CALLS]",
    inner_tags=("[CALL_ID]", "[ARGS]"),
    read=_read_mistral,
)
_MISTRAL = CallForm(clues=("[TOOL_CALLS]",), opening="[TOOL_CALLS]", json_prefix="[TOOL_CALLS][")
_LFM_2 = CallForm(
    clues=("List of tools", "<|tool_call_start|>"),
    opening="<|tool_call_start|>",
    closing="<|tool_call_end|>",
    read=_read_python,
    write=_write_python_list,
)
_LLAMA_3 = CallForm(clues=("ipython",), opening="")

# The first match wins. The order matters, because a template may also contain a later form's clue.
_FORMS = (
    HARMONY,
    PHI,
    _QWEN_3_5,
    TAGGED,
    _GRANITE_3,
    _GEMMA_4,
    _NEWER_MISTRAL,
    _MISTRAL,
    _LFM_2,
    _LLAMA_3,
)


def detect(template: str) -> CallForm | None:
    """Return the form that a chat template's source uses, or None if it knows no tool calls."""
    for form in _FORMS:
        if any(clue in template for clue in form.clues):
            return form
    return None
