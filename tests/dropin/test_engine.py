"""Each script runs on onnxruntime-genai's Engine and on kvext's, and must see the same events."""

import numpy as np
import pytest

import kvext
from tests import peer
from tests.dropin.exports import exported

pytestmark = pytest.mark.hub


class Script:
    def __init__(self, og, model, capacity=8):
        self.og, self.engine, self.seen = og, og.Engine(model), []
        self.buffer, self.requests = self.engine.create_event_buffer(capacity), []

    def request(self, limit=0):
        options = self.og.RequestOptions()
        options.set_max_session_tokens(limit)
        self.requests.append(self.engine.create_request(options=options))
        return self.requests[-1]

    def note(self, call, *arguments):
        try:
            self.seen.append(call(*arguments))
        except RuntimeError:
            self.seen.append("refused")

    def turn(self, request, tokens, limit, **settings):
        def begin():
            options = self.og.TurnOptions(request)
            for name, value in {"max_generated_tokens": limit, **settings}.items():
                getattr(options, f"set_{name}")(value)
            return request.begin_turn(np.array(tokens, np.int32), options)

        self.note(begin)

    def run(self):
        assert self.engine.run(self.buffer) is self.buffer
        self.seen.append(
            [
                (
                    *(self.requests.index(e.request), int(e.flags), e.turn_id, e.token),
                    *(e.finish_reason.name, e.error_code.name, e.matched_stop_string_index),
                    *(
                        e.usage.prompt_tokens,
                        e.usage.generated_tokens,
                        e.usage.cached_prompt_tokens,
                    ),
                )
                for e in self.buffer
            ]
        )

    def drain(self):
        while self.engine.has_pending_requests():
            self.run()


def turns_cancels_and_rewinds(s):
    r = s.request()
    s.run()
    s.turn(r, [], 2), s.turn(r, [5, 6, 7], 2), s.turn(r, [5], 2)
    s.note(r.rewind_to_start_of_turn, 1), s.note(r.set_draft_tokens, np.array([4], np.int32))
    s.drain()
    s.note(r.cancel_turn, 1), s.note(r.cancel_turn, 9)
    s.turn(r, [8, 9], 5), s.run(), s.note(r.cancel_turn, 2), s.note(r.cancel_turn, 2)
    s.turn(r, [8], 1), s.drain()
    for turn in (2, 2, 9):
        s.note(r.rewind_to_start_of_turn, turn)
    s.turn(r, [8, 9], 2), s.drain()
    s.turn(r, [8, 9], 2), s.note(r.cancel_turn, 4), s.drain()
    s.turn(r, [3], 9), s.drain()
    assert s.seen[-1][0][4] == "EOS"
    s.note(r.rewind_to_start_of_turn, 1), s.turn(r, [5, 6, 7], 2), s.drain()
    s.turn(r, [3], 4), s.run(), r.close(), s.drain()
    s.turn(r, [3], 1), s.note(r.close), s.note(r.cancel_turn, 1)


def limits(s):
    for session, turn in (5, 0), (5, 2), (3, 0):
        r = s.request(session)
        s.turn(r, [5, 6, 7], turn), s.drain(), s.turn(r, [5], 1), s.drain(), r.close()
    s.note(s.request, 10**6)


def options_of_one_turn(s):
    r = s.request()
    s.turn(r, [3], 2, min_generated_tokens=5), s.turn(r, [3], 2, temperature=0.5)
    for settings in [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"min_generated_tokens": 6},
        {"do_sample": True, "top_k": 1},
        {},
    ]:
        s.turn(r, [5, 6, 7], 6, **settings), s.drain()


def more_events_than_the_buffer_holds(s):
    s.buffer = s.engine.create_event_buffer(2)
    for index in range(3):
        s.turn(s.request(), [5 + index, 6, 7], 2 + index % 2)
    s.drain()
    s.note(s.requests[0].begin_turn, np.array([5], np.int32), s.og.TurnOptions(s.requests[1]))


@pytest.mark.parametrize(
    "script",
    [turns_cancels_and_rewinds, limits, options_of_one_turn, more_events_than_the_buffer_holds],
)
def test_a_script_sees_the_same_events(script):
    checkpoint = exported("llama_tied")
    ours, theirs = (
        Script(kvext, checkpoint.load()),
        Script(peer.module(), peer.load(checkpoint.folder, 1)),
    )
    script(ours), script(theirs)
    assert ours.seen == theirs.seen
    assert len(ours.seen) > 5


@pytest.mark.parametrize("name", ["EngineEventFlags", "EngineErrorCode", "FinishReason"])
def test_the_numbers_are_the_wheels(name):
    ours, theirs = (getattr(module, name).__members__ for module in (kvext, peer.module()))
    assert {key: int(value) for key, value in ours.items()} == {
        key: int(value) for key, value in theirs.items()
    }
