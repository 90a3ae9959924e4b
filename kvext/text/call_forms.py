"""The ways in which models write tool calls and mark their reasoning."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name
_MALFORMED = ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError
_GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _json_calls(body: str, schemas: Schemas) -> list[Call]:
    """Objects, or lists of them, perhaps with semicolons between."""
    items = []
    while body := body.lstrip("; \n"):
        value, end = json.JSONDecoder(strict=False).raw_decode(body)
        items += value if isinstance(value, list) else [value]
        body = body[end:]
    calls = [(item["name"], item.get("arguments", item.get("parameters", {}))) for item in items]
    return [Call(name, json.loads(own) if isinstance(own, str) else own) for name, own in calls]


def _xml_calls(body: str, schemas: Schemas) -> list[Call]:
    """Values have no quotes, so only the schema tells the text "1" from the number."""
    calls = []
    for name, inside in re.findall(r"<function=(.*?)>(.*?)</function>", body, re.DOTALL):
        arguments = dict(re.findall(r"<parameter=(.*?)>\n?(.*?)\n?</parameter>", inside, re.DOTALL))
        for key, text in arguments.items():
            if not _may_be_text(schemas[name].get("properties", {}).get(key, {}), text):
                with contextlib.suppress(*_MALFORMED):
                    arguments[key] = _literal(ast.parse(text.strip(), mode="eval").body)
                with contextlib.suppress(*_MALFORMED):
                    arguments[key] = json.loads(text)
        calls.append(Call(name, arguments))
    return calls


def _may_be_text(schema: Mapping[str, Any], text: str) -> bool:
    kinds = [str(option.get("type")) for option in schema.get("anyOf", [schema])]
    is_null = text in ("null", "None") and any("null" in kind for kind in kinds)
    return not is_null and (text in schema.get("enum", ()) or any("string" in k for k in kinds))


def _mistral_calls(body: str, schemas: Schemas) -> list[Call]:
    parts = (each.partition("[ARGS]") for each in body.split("[TOOL_CALLS]"))
    return [Call(head.partition("[CALL_ID]")[0].strip(), json.loads(own)) for head, _, own in parts]


def _python_calls(body: str, schemas: Schemas) -> list[Call]:
    """The text is parsed, and never run."""
    tree: Any = ast.parse(body.strip(), mode="eval").body
    nodes: list[Any] = tree.elts if isinstance(tree, ast.List) else [tree]
    if any(node.args for node in nodes):
        raise ValueError("an argument has no name")
    return [
        Call(ast.unparse(node.func), {word.arg: _literal(word.value) for word in node.keywords})
        for node in nodes
    ]


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonNames().visit(node))


def _gemma_calls(body: str, schemas: Schemas) -> list[Call]:
    """JSON, but that keys are bare and strings lie unescaped between two special tokens."""
    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    parts = (brace + rest).split(_GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        re.sub(r"([{,])\s*([^{}\[\],:]+?)\s*:", r'\1"\2":', part).replace(":None", ":null")
        for part in parts[::2]
    )
    return [Call(name, json.loads("".join(parts)))]


def _as_json(call: Call) -> str:
    return json.dumps(call._asdict(), ensure_ascii=False)


def _as_json_list(calls: list[Call]) -> str:
    return f"[{', '.join(map(_as_json, calls))}]"


def _as_tagged_json(calls: list[Call]) -> str:
    return "\n" + "\n</tool_call>\n<tool_call>\n".join(map(_as_json, calls)) + "\n"


def _as_python(calls: list[Call]) -> str:
    def keywords(call: Call) -> str:
        pairs = call.arguments.items()
        return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)

    return f"[{', '.join(f'{call.name}({keywords(call)})' for call in calls)}]"


@dataclass(frozen=True)
class CallForm:
    signs: tuple[str, ...]  # a template that holds any of these has this form
    opening: str  # without one, a call is the whole reply
    closing: str = ""  # without one, calls run to the end of the reply
    read: Callable[[str, Schemas], list[Call]] = _json_calls
    write: Callable[[list[Call]], str] = _as_json_list  # for a template that leaves calls out
    lead: str = ""  # what the model writes before a call's JSON object, if its calls are such
    inner_marks: tuple[str, ...] = ()  # other special tokens that `read` must see

    def calls(self, body: str, schemas: Schemas) -> list[Call]:
        """None, unless all of `body` is calls of those tools. Any model may lapse into JSON."""
        for read in _json_calls, self.read:
            with contextlib.suppress(*_MALFORMED):
                calls = read(body, schemas)
                json.dumps(calls, allow_nan=False)  # Python's literals include sets and bytes
                if all(call.name in schemas and isinstance(call.arguments, dict) for call in calls):
                    return calls
        return []


# Qwen2.5 and 3, SmolLM3 and Granite 4. A model that has no form of its own is asked for this one.
TAGGED = CallForm(
    ("<tool_call>",), "<tool_call>", "</tool_call>", write=_as_tagged_json, lead="<tool_call>\n"
)
HARMONY = CallForm(  # gpt-oss
    ("<|channel|>",), "<|message|>", "<|end|>", inner_marks=("<|channel|>", "<|constrain|>")
)
PHI = CallForm(("<|/tool|>",), "<|tool_call|>", "<|/tool_call|>", lead="<|tool_call|>[")
_FORMS = (
    HARMONY,
    PHI,
    CallForm(("<function=",), "<tool_call>", "</tool_call>", _xml_calls),  # Qwen3.5
    TAGGED,
    CallForm(("<|tool_call|>",), "<|tool_call|>", lead="<|tool_call|>["),  # Granite 3
    CallForm(  # Gemma 4
        ("<|tool_call>",), "<|tool_call>", "<tool_call|>", _gemma_calls, inner_marks=(_GEMMA_QUOTE,)
    ),
    CallForm(  # Mistral's newer models
        ("[ARGS]",), "[TOOL_CALLS]", read=_mistral_calls, inner_marks=("[CALL_ID]", "[ARGS]")
    ),
    CallForm(("[TOOL_CALLS]",), "[TOOL_CALLS]", lead="[TOOL_CALLS]["),
    CallForm(  # LFM2
        ("List of tools", "<|tool_call_start|>"),
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        _python_calls,
        _as_python,
    ),
    CallForm(("ipython",), ""),  # Llama 3
)
_THOUGHT_MARKS = ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")


def call_form(template: str) -> CallForm | None:
    return next((form for form in _FORMS if any(sign in template for sign in form.signs)), None)


def thought_marks(template: str) -> tuple[str, str]:
    """What opens and what closes the reasoning at the start of a reply."""
    return next((pair for pair in _THOUGHT_MARKS if pair[1] in template), ("<think>", "</think>"))
