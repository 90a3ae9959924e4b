"""Ctrl-C at any point of any of an engine's calls leaves that call done or undone."""

from types import SimpleNamespace

import pytest

import kvext
from tests.checkpoints import talker
from tests.editing.faults import assert_pool_is_sound, fails, stages
from tests.search.test_turns import begin, drained

SAMPLED = {"do_sample": True, "seed": 1}


def prepared(model):
    """Return an engine with an idle request, and two whose turns have had one token."""
    engine = kvext.Engine(model)
    idle, ending, running = requests = [engine.create_request() for _ in range(3)]
    begin(idle, [4, 5], 1)
    drained(engine)
    begin(ending, [5], 2, **SAMPLED)
    begin(running, [6], 4, guidance=("regex", "wxyz"), stop_strings=["wxy"])
    engine.run(engine.create_event_buffer(9))
    options = kvext.TurnOptions(idle)
    options.set_max_generated_tokens(2)
    buffer = engine.create_event_buffer(9)
    return SimpleNamespace(**locals())


def future(w):
    """Return every event from now on, through one more turn of each request."""
    events = [*w.buffer, *drained(w.engine)]
    turn_ids = []
    for request in w.requests:
        try:
            turn_ids.append(begin(request, [7, 8], 2, do_sample=request is w.ending))
        except ValueError as error:
            turn_ids.append(str(error))
    events += drained(w.engine)
    # The next token alone could be the same by chance, so the length of the context counts too.
    lengths = [len(request.conversation.sequence) for request in w.requests]
    reports = [(w.requests.index(e.request), e.turn_id, e.token, e.finish_reason) for e in events]
    return reports, turn_ids, lengths, w.engine.get_speculative_stats()


CALLS = {
    "begin_turn": lambda w: w.idle.begin_turn([9, 10], w.options),
    "cancel_turn": lambda w: w.running.cancel_turn(1),
    "rewind_to_start_of_turn": lambda w: w.idle.rewind_to_start_of_turn(1),
    "set_draft_tokens": lambda w: w.running.set_draft_tokens([3 + ord("x")]),
    "close": lambda w: w.running.close(),
    "run": lambda w: w.engine.run(w.buffer),
    "has_pending_requests": lambda w: w.engine.has_pending_requests(),
    "create_request": lambda w: w.engine.create_request(),
}
# No caller can tell whether these have been done, as long as no event is lost or repeated.
INVISIBLE = {"run", "has_pending_requests", "create_request"}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_stage_leaves_a_call_undone_or_done(name):
    model = talker().load()
    call = CALLS[name]
    undone = future(prepared(model))
    w = prepared(model)
    numbers = stages(lambda: call(w))
    done = future(w)
    assert (done == undone) == (name in INVISIBLE)
    outcomes = []
    for stage in numbers:
        w = prepared(model)
        has_raised = fails(lambda: call(w), stage, KeyboardInterrupt, model)  # noqa: B023
        assert_pool_is_sound(model)
        found = future(w)
        assert found == done or (has_raised and found == undone), stage
        if has_raised:
            outcomes.append(found != undone)
    assert outcomes == sorted(outcomes)  # There is one moment at which it takes effect.
    assert not outcomes[0]
