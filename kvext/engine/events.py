"""What an engine reports, under onnxruntime-genai's names and numbers."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple


class EngineEventFlags(IntFlag):
    """Says what an event reports. One event can have several flags."""

    NONE = 0
    TOKEN = 1
    TURN_FINISHED = 2
    CAPACITY_BLOCKED = 4
    FAILED = 8
    RETRYABLE = 16


class EngineErrorCode(IntEnum):
    """Says why a turn failed."""

    NONE = 0
    CAPACITY_DEFERRED = 1
    EXECUTION_CAPACITY_EXCEEDED = 2
    RETRYABLE_EXECUTION = 3
    REQUEST_UNSERVICEABLE = 4
    ENGINE_CONTRACT_FAILURE = 5
    ENGINE_EXECUTION_FAILURE = 6


class FinishReason(IntEnum):
    """Says why a turn ended."""

    NONE = 0
    EOS = 1
    STOP_STRING = 2
    MAX_GENERATED_TOKENS = 3
    MAX_SESSION_TOKENS = 4
    CANCELLED = 5
    FAILED = 6


@dataclass(frozen=True)
class TurnUsage:
    """Counts the tokens of one turn."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_prompt_tokens: int = 0  # the prompt's tokens that were found already computed


@dataclass(frozen=True)
class EngineCapabilities:
    """Holds an engine's limits."""

    configured_max_batch_size: int
    max_scheduled_tokens: int
    max_request_length: int


class EngineEvent(NamedTuple):
    """Reports a turn's new token, its end, or both."""

    flags: EngineEventFlags
    request: Any  # a kvext.Request
    turn_id: int
    token: int | None = None
    finish_reason: FinishReason = FinishReason.NONE
    matched_stop_string_index: int | None = None
    error_code: EngineErrorCode = EngineErrorCode.NONE
    usage: TurnUsage = TurnUsage()
    error_message: str | None = None
