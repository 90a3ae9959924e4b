"""Samples all rows of a step, each on the device that holds its logits."""

from collections.abc import Sequence

from kvext.errors import InputError
from kvext.sampling.inputs import Sample, SamplingInput, sample_on_host
from kvext.sampling.on_device import sample_on_device


def sample_each(inputs: Sequence[SamplingInput]) -> list[Sample | InputError]:
    """Return each row's sample, or an error in its place if its logits allow no token."""
    on_gpu = [each for each in inputs if each.logits.is_on_gpu]
    from_gpu = iter(sample_on_device(on_gpu) if on_gpu else ())
    results: list[Sample | InputError] = []
    for each in inputs:
        try:
            results.append(next(from_gpu) if each.logits.is_on_gpu else sample_on_host(each))
        except InputError as error:
            results.append(error.with_traceback(None))  # its frames would keep the logits alive
    return results


def sample_all(inputs: Sequence[SamplingInput]) -> list[Sample]:
    """Return each row's sample, and raise if any row's logits allow no token."""
    samples = []
    for result in sample_each(inputs):
        if isinstance(result, InputError):
            raise InputError(*result.args)
        samples.append(result)
    return samples
