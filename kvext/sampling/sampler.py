"""Answers a step's questions where their logits lie."""

from collections.abc import Sequence

from torch import Tensor

from kvext.errors import InputError
from kvext.sampling.inputs import Sample, SamplingInput, sample_on_host
from kvext.sampling.on_device import sample_on_device


def sample_each(questions: Sequence[SamplingInput]) -> list[Sample | InputError]:
    """A row whose logits allow no choice gives an error in its place, and spoils no other."""
    on_gpu = [question for question in questions if isinstance(question.logits.stored, Tensor)]
    from_gpu = iter(sample_on_device(on_gpu) if on_gpu else ())
    found: list[Sample | InputError] = []
    for question in questions:
        try:
            is_on_gpu = isinstance(question.logits.stored, Tensor)
            found.append(next(from_gpu) if is_on_gpu else sample_on_host(question))
        except InputError as error:
            found.append(error.with_traceback(None))  # its frames would keep the logits alive
    return found


def sample_all(questions: Sequence[SamplingInput]) -> list[Sample]:
    found = []
    for outcome in sample_each(questions):
        if isinstance(outcome, InputError):
            raise InputError(*outcome.args)
        found.append(outcome)
    return found
