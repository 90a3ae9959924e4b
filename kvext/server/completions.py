"""`/v1/completions`: translates a request into prompts and options, and its replies into JSON."""

from typing import Any

from kvext.errors import InputError, shown
from kvext.scheduling.prompts import ids_of
from kvext.scheduling.stepper import Progress, Submission
from kvext.search.scoring import Logprobs
from kvext.server.bodies import CompletionBody
from kvext.server.choices import Choices, finite, token_bytes, token_text
from kvext.server.exchange import Json
from kvext.server.service import Client, Service

_USUAL_MAX_TOKENS = 16  # OpenAI's default


class Completion(Choices):
    """Handles one request for a completion, from its body to the choices of its answer."""

    def __init__(self, service: Service, client: Client, text: bytes) -> None:
        body = CompletionBody.parse(text)
        core = service.core
        limit = body.max_tokens
        if limit is None:
            limit = service.max_new_tokens or _USUAL_MAX_TOKENS
        schema = body.response_format.enforced()
        options = service.options(
            client, body, limit, schema, stop=body.stop, logprobs=body.logprobs
        )
        given = _prompts(body.prompt)
        service.check_count(len(given) * body.n)
        prompts = [ids_of(core, "prompt", each) for each in given]
        has_scores = body.logprobs is not None
        submission = Submission(
            options, prompts, body.n, body.stream, scores_prompts=body.echo and has_scores
        )
        super().__init__(service.name(body.model), submission, body, "cmpl-", "text_completion")

        self._echoes = body.echo
        self._token_bytes = token_bytes(core) if has_scores else None
        self._texts = [
            each if isinstance(each, str) else core.codec.decode(ids, skip_special=False)
            for each, ids in zip(given, prompts, strict=True)
        ]
        # For each reply, where its next token starts, in characters from the start of its prompt.
        self._offsets: dict[int, int] = {}

    def choice(self, progress: Progress) -> Json | None:
        """Return a reply's choice, or None if a stream has nothing new to send."""
        index = progress.reply
        prompt_index = index // self.submission.n
        prompt_text = self._texts[prompt_index]
        shows_prompt = self._echoes and index not in self._offsets
        self._offsets.setdefault(index, len(prompt_text))
        text = "".join(part.text for part in progress.parts)
        if shows_prompt:
            text = prompt_text + text
        if not self._token_bytes:
            return {"text": text, "logprobs": None} if text or progress.stop_reason else None
        scores = progress.scores
        # Evaluation harnesses take an echo's last entry for the new token, even if it is a stop id.
        if progress.stop_reason == "eos" and not self._echoes:
            scores = scores[:-1]
        prompt_scores = []
        if shows_prompt:
            first_token = self.submission.prompts[prompt_index][0]
            prompt_scores = [Logprobs(first_token, 0, {}), *progress.prompt_scores]
        logprobs = self._logprobs(index, prompt_scores + scores, len(prompt_scores))
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, index: int, scores: list[Logprobs], n_of_prompt: int) -> Json:
        assert self._token_bytes
        spellings = [self._token_bytes(score.token) for score in scores]
        # A character that is split between tokens counts in the token that has its first byte.
        widths = [sum(byte & 0xC0 != 0x80 for byte in spelling) for spelling in spellings]
        # Count back from the prompt's end: its text lacks any BOS or space that encoding adds.
        offset = self._offsets[index] - sum(widths[:n_of_prompt])
        offsets = []
        for width in widths:
            offsets.append(max(offset, 0))
            offset += width
        self._offsets[index] = offset
        own: list[Any] = [finite(score.logprob) for score in scores]
        best: list[Any] = [self._best(score) for score in scores]
        if n_of_prompt:
            own[0] = best[0] = None  # Nothing comes before the first token.
        return {
            "tokens": list(map(token_text, spellings)),
            "token_logprobs": own,
            "top_logprobs": best,
            "text_offset": offsets,
        }

    def _best(self, score: Logprobs) -> dict[str, float]:
        """Return the best ids and the token itself, by their text.

        Of two ids that have the same text, the likelier one counts.
        """
        assert self._token_bytes
        found: dict[str, float] = {}
        for token, logprob in (score.best | {score.token: score.logprob}).items():
            found.setdefault(token_text(self._token_bytes(token)), finite(logprob))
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
