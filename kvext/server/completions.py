"""`/v1/completions`"""

from typing import Any

from kvext.errors import InputError, shown
from kvext.scheduling.logprobs import Scored
from kvext.scheduling.prompts import ids_of
from kvext.server.answers import Json, finite, token_bytes, token_text
from kvext.server.bodies import CompletionBody
from kvext.server.service import Service, Work, checked_prompt
from kvext.server.stepper import Progress

_USUAL_MAX_TOKENS = 16  # OpenAI's


class Completion:
    id_prefix, kind = "cmpl-", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        terms = service.terms(body, _USUAL_MAX_TOKENS, logprobs=body.logprobs)
        given, model = _prompts(body.prompt), terms.model
        service.check_count(len(given) * body.n)
        prompts = [checked_prompt(terms, ids_of(model, "prompt", each, True)) for each in given]
        has_scores = body.logprobs is not None
        self.work = Work(terms, prompts, body.n, body.stream, body.echo and has_scores)
        self._echoes, self._bytes = body.echo, token_bytes(model) if has_scores else None
        self._texts = [
            each if isinstance(each, str) else model.codec.decode(ids, skip_special=False)
            for each, ids in zip(given, prompts, strict=True)
        ]
        self._offsets: dict[int, int] = {}  # of each reply's next token, from its prompt's start

    def choice(self, progress: Progress) -> Json | None:
        index, prompt = progress.reply, progress.reply // self.work.n
        shows_prompt = self._echoes and index not in self._offsets
        self._offsets.setdefault(index, len(self._texts[prompt]))
        text = (self._texts[prompt] if shows_prompt else "") + progress.text
        if not self._bytes:
            return {"text": text, "logprobs": None} if text or progress.stop_reason else None
        scores = progress.scores
        # Evaluation harnesses take an echo's last entry for the new token, even if it is a stop id.
        if progress.stop_reason == "eos" and not self._echoes:
            scores = scores[:-1]
        if shows_prompt:
            scores = [Scored(self.work.prompts[prompt][0], 0, {}), *progress.prompt_scores, *scores]
        logprobs = self._logprobs(index, scores, len(self.work.prompts[prompt]) * shows_prompt)
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, index: int, scores: list[Scored], n_of_prompt: int) -> Json:
        assert self._bytes
        spellings = [self._bytes(score.token) for score in scores]
        # A character counts at its first byte.
        widths = [sum(byte & 0xC0 != 0x80 for byte in spelling) for spelling in spellings]
        # Counted back from the prompt's end: its text lacks any BOS or space that encoding adds.
        offsets, at = [], self._offsets[index] - sum(widths[:n_of_prompt])
        for width in widths:
            offsets.append(max(at, 0))
            at += width
        self._offsets[index] = at
        own: list[Any] = [finite(score.logprob) for score in scores]
        best: list[Any] = [self._best(score) for score in scores]
        if n_of_prompt:
            own[0] = best[0] = None  # nothing comes before the first token
        tokens = list(map(token_text, spellings))
        return {
            "tokens": tokens,
            "token_logprobs": own,
            "top_logprobs": best,
            "text_offset": offsets,
        }

    def _best(self, score: Scored) -> dict[str, float]:
        """With the token itself. Of two ids that are spelt alike, the likelier counts."""
        assert self._bytes
        found: dict[str, float] = {}
        for token, logprob in (score.best | {score.token: score.logprob}).items():
            found.setdefault(token_text(self._bytes(token)), finite(logprob))
        return found


def _prompts(prompt: Any) -> list[Any]:
    def is_one(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(token) is int for token in value)
        return is_ids or isinstance(value, str)

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise InputError(f"prompt is {shown(prompt)}, but must be text, ids, or a list of either")
