"""Reads and writes the text of tool calls, in each syntax that a family of models uses."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kvext.text.argument_types import forbids_key, may_be_text, text_or_value

Schemas = Mapping[str, Mapping[str, Any]]  # the schema of each tool's arguments, by the tool's name

# A reader raises one of these if its text is not in its syntax.
MALFORMED = ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError
GEMMA_QUOTE = '<|"|>'
DEEPSEEK_CALL_START = "<｜tool▁call▁begin｜>"
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"

_JSON = json.JSONDecoder(strict=False)  # models write real line breaks inside strings


class Call(NamedTuple):
    """A tool call as a model writes it, which is without an id."""

    name: str
    arguments: dict[str, Any]


def _whole_matches(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """Yield the matches that make up all of the text, apart from whitespace between them."""
    compiled = re.compile(rf"\s*(?:{pattern})\s*", re.DOTALL)
    start = 0
    while start < len(text.rstrip()):
        match = compiled.match(text, start)
        if not match:
            raise ValueError("there is other text between the calls or their arguments")
        yield match
        start = match.end()


def read_json(text: str, schemas: Schemas) -> list[Call]:
    """Read JSON objects, or lists of them, which may be separated by semicolons."""
    items = []
    while text := text.lstrip("; \n"):
        value, end = _JSON.raw_decode(text)
        items += value if isinstance(value, list) else [value]
        text = text[end:]
    calls = []
    for item in items:
        arguments = item.get("arguments", item.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        calls.append(Call(item["name"], arguments))
    return calls


def read_named_json(head: str, tail: str, text: str, schemas: Schemas) -> list[Call]:
    """Read calls that each have their name in the pattern `head`, then JSON, and then `tail`."""
    calls = []
    while text := text.strip():
        name = re.match(rf"{head}\s*", text)
        if not name:
            raise ValueError("a call has no name")
        arguments, end = _JSON.raw_decode(text, name.end())
        ending = re.match(rf"\s*{tail}", text[end:])
        if not ending:
            raise ValueError("a call has no end")
        calls.append(Call(name[1], arguments))
        text = text[end + ending.end() :]
    return calls


def read_qwen_xml(text: str, schemas: Schemas) -> list[Call]:
    """Read `<function=name><parameter=key>value</parameter></function>`.

    Nothing in a value is escaped. So a closing tag counts only if the next tag follows it.
    """
    function = r"<function=([^>]*)>(.*?)</function>(?=\s*(?:<function=|\Z))"
    calls = []
    for call in _whole_matches(function, text):
        pairs = _qwen_parameters(call[2], schemas[call[1]])
        if any(value.count("<parameter=") > value.count("</parameter>") for _, value in pairs):
            raise ValueError("a parameter is not closed")
        calls.append(_typed_call(call[1], pairs, schemas))
    return calls


def _qwen_parameters(text: str, schema: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each parameter's key and text.

    A parameter whose key the schema forbids is part of the value before it, if that may be text.
    """
    parameter = r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
    pairs: list[tuple[str, str]] = []
    value_start = 0
    for match in _whole_matches(parameter, text):
        if pairs and forbids_key(schema, match[1]):
            key = pairs[-1][0]
            joined = text[value_start : match.end(2)]
            if may_be_text(schema, key, joined):
                pairs[-1] = key, joined
                continue
        pairs.append((match[1], match[2]))
        value_start = match.start(2)
    return pairs


def read_minicpm_xml(text: str, schemas: Schemas) -> list[Call]:
    """Read `name"><param name="key">value</param>`. A value with markup in it is CDATA."""
    name, _, inside = text.partition('">')
    parameter = r'<param name="([^"]*)">(?:<!\[CDATA\[(.*?)\]\]>|([^<]*))</param>'
    pairs = [(each[1], each[2] or each[3] or "") for each in _whole_matches(parameter, inside)]
    return [_typed_call(name.removeprefix(' name="'), pairs, schemas)]


def _typed_call(name: str, pairs: list[tuple[str, str]], schemas: Schemas) -> Call:
    """Parse values that have no quotes, where only the schema tells the string "1" from 1."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an argument is given twice")
    schema = schemas[name]
    return Call(name, {key: text_or_value(schema, key, text, _value(text)) for key, text in pairs})


def _value(text: str) -> Any:
    """Return the value that the text spells in JSON or in Python, or else the text."""
    with contextlib.suppress(*MALFORMED):
        return _as_json_data(json.loads(text))
    if re.match(r"\s*(?:[\[{(']|(?:True|False|None)\s*\Z)", text):
        with contextlib.suppress(*MALFORMED):
            return _as_json_data(_python_literal(_python_tree(text)))
    return text


def _as_json_data(value: Any) -> Any:
    """Turn tuples into lists. Raise for NaN, and for Python's sets and bytes."""
    return json.loads(json.dumps(value, allow_nan=False))


_NAME = r"""[^\s=(),:'"\[\]{}]+"""
_PYTHON_TOKEN = re.compile(
    "|".join(
        [
            r'"""(?:\\.|[^\\])*?"""',
            r"'''(?:\\.|[^\\])*?'''",
            r""""(?:\\.|[^"\\\n])*"(?=\s*[,:)\]}])""",
            r"""'(?:\\.|[^'\\\n])*'(?=\s*[,:)\]}])""",
            # LFM2.5's template escapes neither quotes nor line breaks in an argument.
            rf"""(?<==)(?P<quote>['"])(?P<unescaped>.*?)(?P=quote)"""
            rf"(?=,\s*{_NAME}=|\)(?:,\s*{_NAME}\(|\]?\s*\Z))",
            rf"(?P<name>{_NAME})(?=\s*[(=])",
            _NAME,
        ]
    ),
    re.DOTALL,
)


def read_python(text: str, schemas: Schemas) -> list[Call]:
    """Read `name(key=value)`, or a list of such calls. The text is parsed, and never run.

    Python allows no name such as `get-weather` or `from`, so identifiers stand in for all names.
    """
    names: dict[str, str] = {}

    def as_python(token: re.Match[str]) -> str:
        if token["name"]:
            identifier = f"name{len(names)}"
            names[identifier] = token["name"]
            return identifier
        return repr(token["unescaped"]) if token["quote"] else token[0]

    tree: Any = _python_tree(_PYTHON_TOKEN.sub(as_python, text))
    nodes: list[Any] = tree.elts if isinstance(tree, ast.List) else [tree]
    calls = []
    for node in nodes:
        if node.args:
            raise ValueError("an argument has no name")
        arguments = {names[each.arg]: _python_literal(each.value) for each in node.keywords}
        calls.append(Call(names[node.func.id], arguments))
    return calls


def _python_tree(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except MemoryError:  # the parser's own stack is full
        raise ValueError("the text is nested too deeply") from None


class _JsonConstants(ast.NodeTransformer):
    """Accepts JSON's `true`, `false` and `null` in a Python literal."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _python_literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


def read_gemma(text: str, schemas: Schemas) -> list[Call]:
    """Read `call:name{key:value}`, by converting it to JSON.

    Keys have no quotes, and a string stands unescaped between two special tokens.
    """
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    as_json = ""
    for index, part in enumerate((brace + rest).split(GEMMA_QUOTE)):
        if index % 2:  # every second part is inside quotes
            as_json += json.dumps(part)
        else:
            with_quoted_keys = re.sub(r"([{,])\s*([^{}\[\],:]+?)\s*:", r'\1"\2":', part)
            as_json += re.sub(r"(?<=[:,\[])None\b", "null", with_quoted_keys)
    return [Call(name, json.loads(as_json))]


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_json_list(calls: list[Call]) -> str:
    return _dumped([call._asdict() for call in calls])


def write_tagged_json(calls: list[Call]) -> str:
    objects = (_dumped(call._asdict()) for call in calls)
    return "\n" + "\n</tool_call>\n<tool_call>\n".join(objects) + "\n"


def write_python_list(calls: list[Call]) -> str:
    return f"[{', '.join(map(_as_python, calls))}]"


def _as_python(call: Call) -> str:
    keywords = (f"{key}={_dumped(value)}" for key, value in call.arguments.items())
    return f"{call.name}({', '.join(keywords)})"


def write_deepseek(calls: list[Call]) -> str:
    return "\n".join(
        f"{DEEPSEEK_CALL_START}function{DEEPSEEK_SEPARATOR}{call.name}\n"
        f"```json\n{_dumped(call.arguments)}\n```{DEEPSEEK_CALL_END}"
        for call in calls
    )
