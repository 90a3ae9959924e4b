"""Answers a step's questions where their logits lie."""

from collections.abc import Sequence

from torch import Tensor

from kvext.choosing.on_device import answer_on_device
from kvext.choosing.question import Choice, Question, answer_on_host
from kvext.errors import InputError


def outcomes(questions: Sequence[Question]) -> list[Choice | InputError]:
    """A row whose logits allow no choice gives an error in its place, and spoils no other."""
    on_gpu = [question for question in questions if isinstance(question.logits.stored, Tensor)]
    from_gpu = iter(answer_on_device(on_gpu) if on_gpu else ())
    found: list[Choice | InputError] = []
    for question in questions:
        try:
            is_on_gpu = isinstance(question.logits.stored, Tensor)
            found.append(next(from_gpu) if is_on_gpu else answer_on_host(question))
        except InputError as error:
            found.append(error.with_traceback(None))  # its frames would keep the logits alive
    return found


def choices(questions: Sequence[Question]) -> list[Choice]:
    found = []
    for outcome in outcomes(questions):
        if isinstance(outcome, InputError):
            raise InputError(*outcome.args)
        found.append(outcome)
    return found
