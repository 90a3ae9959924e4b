"""Works out from a chat template how its model writes reasoning and tool calls."""

import dataclasses
import functools
import re
from collections.abc import Iterable

from kvext.text import call_forms
from kvext.text.chat_template import ChatTemplate
from kvext.text.codec import Codec
from kvext.text.probes import Probes, needs_parts

RESULT_TAGS = "<tool_response>", "</tool_response>"  # for a template that has no role for results

# The tags that open and close reasoning, in Mistral's models and in Gemma 4.
_OTHER_REASONING_TAGS = ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")
_USUAL_REASONING_TAGS = "<think>", "</think>"
_HARMONY_FINAL_CHANNEL = "<|channel|>final<|message|>"
FUNCTIONARY_TO_USER = "all\n"
_TAG = re.compile(r"[<\[].*[^\W_].*|<\|.+")
_TAG_WITH_BAR = re.compile(r"<.*[|｜].*>")


class ChatFormat:
    """Detects the conventions of one chat template, once for all requests."""

    def __init__(self, template: ChatTemplate, codec: Codec) -> None:
        if needs_parts(template):
            template = dataclasses.replace(template, needs_parts=True)
        self.template = template
        self.probes = probes = Probes(template)
        self._codec = codec
        self.reasoning_start, self.reasoning_end = _reasoning_tags(template.source)
        # SentencePiece puts a space before a text, and so before a reply.
        self.adds_leading_space = codec.decode(codec.encode("a"), skip_special=True).startswith(" ")

        rendered_call = probes.rendered_call()
        own_form: call_forms.CallForm | None
        if rendered_call:
            own_form = call_forms.of_rendered_call(rendered_call)
        else:
            own_form = call_forms.of_source(template.source)
        self.is_harmony = own_form is call_forms.HARMONY  # gpt-oss's format
        self.is_functionary = own_form is call_forms.FUNCTIONARY
        self.has_reasoning = self.is_harmony or any(
            clue in template.source
            for clue in (self.reasoning_start, self.reasoning_end, "enable_thinking")
        )
        self.before_content = ""  # what the model writes between any reasoning and its content
        if self.is_harmony:
            self.before_content = _HARMONY_FINAL_CHANNEL
        elif self.is_functionary:
            self.before_content = FUNCTIONARY_TO_USER
        self.renders_tools = probes.shows_tools()
        # Where we describe the tools ourselves, we also ask for our form, and use it throughout.
        has_place_for_tools = self.renders_tools or own_form is call_forms.PHI
        self.call_form = own_form if own_form and has_place_for_tools else call_forms.TAGGED
        # A reply may still be in the form that the model was trained on.
        self.reply_forms = list(dict.fromkeys([self.call_form, own_form or self.call_form]))

        uses_own_form = self.call_form is own_form
        self.renders_calls = uses_own_form and bool(rendered_call)
        self.renders_calls_after_text = uses_own_form and bool(probes.rendered_call("a"))
        self.renders_parallel_calls = probes.shows_parallel_calls()
        self.renders_results = uses_own_form and probes.shows_result(follows_call=True)
        self.renders_results_without_calls = probes.shows_result(follows_call=False)
        self.renders_system_messages = functools.cache(probes.shows_system_messages)
        self.writes_image_tag = functools.cache(probes.writes_image_tag)

        # Decoding drops special tokens, but the reply's parser must see these.
        self._reasoning_tags = [self.reasoning_start, self.reasoning_end]
        self._call_tags = [
            tag
            for form in self.reply_forms
            for tag in (form.opening, form.closing, *form.inner_tags)
        ]
        self._reasoning_tokens = _starting(codec.special, self._reasoning_tags)
        self._call_tokens = _starting(codec.special, self._call_tags)

    def visible_special_tokens(self, may_call_tools: bool) -> frozenset[str]:
        """Return the special tokens that a reply's text must show for it to be parsed."""
        if may_call_tools or self.is_harmony:  # Harmony has the same tags around every message
            return self._reasoning_tokens | self._call_tokens
        return self._reasoning_tokens

    def call_starts(self) -> tuple[int, ...]:
        """Return the ids of the tokens with which the opening tag of a call can start."""
        if self.before_content:  # Then content starts in the same way as a call.
            return ()
        opening = self.call_form.opening
        ids = (self._codec.token_id(opening[:end]) for end in range(1, len(opening) + 1))
        return tuple(token for token in ids if token is not None)

    def turn_tokens(self) -> frozenset[str]:
        """Return the special tokens, and any other added tokens that start or end a turn.

        DeepSeek's vocabularies, for one, do not flag their turns' tokens as special.
        """
        before, after = self.probes.plain_conversation()
        # A template's own system prompt may also mention tags, which are no part of a turn.
        tokens = {
            token
            for token in self._added_tags()
            if token in after or (token in before and _TAG_WITH_BAR.fullmatch(token))
        }
        in_replies = _starting(tokens, self._reasoning_tags + self._call_tags)
        return frozenset(self._codec.special) | (tokens - in_replies)

    def markup_tokens(self) -> frozenset[str]:
        """Return all the tokens that give a prompt its structure, such as `<tool_response>`.

        Other added tokens are ordinary text, such as Gemma's runs of spaces and its HTML tags.
        """
        tags = [*self._reasoning_tags, *self._call_tags, *RESULT_TAGS]
        written = "\n".join([self.template.source, self.probes.rendered_call(), *tags])
        return self.turn_tokens() | {
            token
            for token in self._added_tags()
            if token in written
            or _TAG_WITH_BAR.fullmatch(token)
            or token.replace("/", "", 1) in self._codec.special  # Phi-3's </s>
        }

    def ends_in_reasoning(self, prompt: str) -> bool:
        """Return whether the prompt has already opened the reply's reasoning."""
        return prompt.rstrip().endswith(self.reasoning_start)

    def guided_prefill(self, prompt: str) -> str:
        """Return the text to add to a prompt so that the reply's first token starts its answer.

        A grammar applies from that token on, so the model cannot write this text itself.
        """
        return self.end_of_open_reasoning(prompt) + self.before_content

    def end_of_open_reasoning(self, prompt: str) -> str:
        """Return the text that closes any reasoning which the prompt has opened."""
        return f"{self.reasoning_end}\n\n" if self.ends_in_reasoning(prompt) else ""

    def forced_call_prefill(self, prompt: str) -> str:
        """Return the text to add to a prompt so that the reply starts with a call's JSON."""
        return self.guided_prefill(prompt) + self.call_form.json_prefix

    def _added_tags(self) -> list[str]:
        return [token for token in self._codec.added if _TAG.fullmatch(token)]


def _reasoning_tags(template: str) -> tuple[str, str]:
    for start, end in _OTHER_REASONING_TAGS:
        if end in template:
            return start, end
    return _USUAL_REASONING_TAGS


def _starting(tokens: Iterable[str], tags: list[str]) -> frozenset[str]:
    """Return the tokens with which any of the tags begins."""
    return frozenset(token for token in tokens if any(tag.startswith(token) for tag in tags))
