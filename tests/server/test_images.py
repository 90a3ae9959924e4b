"""The three chat routes take images, but only those that a request itself holds."""

import contextlib
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvext.search import step
from kvext.server import body_reading, request_images
from kvext.server.fields import MOST_BODY_BYTES
from kvext.server.request_images import MOST_BYTES_WITH_IMAGES
from kvext.vision.encoder import Encoder
from tests.server.serving import raw_request, refusal, sending, served, user
from tests.vision.models import asking, data_url, picture, with_vision

CHAT = "/v1/chat/completions"
PLACES = "queue_places"
URL = data_url(picture())
# A decoder ignores what follows the image.
LARGE_URL = URL.replace("=", "A") + "A" * (MOST_BODY_BYTES + 1024)


@pytest.fixture(scope="module")
def server():
    with served(with_vision("llava").folder, "--temperature=0", "--max-new-tokens=4") as own:
        yield own


def for_chat(url):
    image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return [user([image, {"type": "text", "text": "What?"}])]


def for_responses(url):
    image = {"type": "input_image", "image_url": url, "detail": "auto"}
    return [user([image, {"type": "input_text", "text": "What?"}])]


def block(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


def test_each_route_answers_as_the_model_does(server):
    model = with_vision("llava").load()
    texts = set()
    for image in picture(seed=1), picture():
        url = data_url(image)
        expected = model.chat(asking(image, "What?"), max_new_tokens=4)
        completion = server.chat(for_chat(url), max_tokens=4)
        assert completion.choices[0].message.content == expected.text
        response = server.respond(for_responses(url))
        assert response.output_text == expected.text
        assert response.usage.input_tokens_details.cached_tokens >= 16
        messages = [user([block(url), {"type": "text", "text": "What?"}])]
        assert server.message(messages, max_tokens=4).content[0].text == expected.text
        count = server.anthropic.messages.count_tokens(model=server.name, messages=messages)
        assert count.input_tokens == completion.usage.prompt_tokens == 29
        texts.add(expected.text)
    assert len(texts) == 2
    later = model.chat([*asking(image, "What?"), expected.message, user("And?")], max_new_tokens=4)
    assert server.respond("And?", previous_response_id=response.id).output_text == later.text


def test_a_tools_result_may_hold_an_image(server, monkeypatch):
    prompts = server.script(monkeypatch, "ok")
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block(URL)]}
    server.message([user("a"), {"role": "assistant", "content": [call]}, user([result])])
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = [{"type": "input_image", "image_url": URL}]
    server.respond(
        [user("a"), call, {"type": "function_call_output", "call_id": "1", "output": output}]
    )
    assert prompts[0] == prompts[1]
    assert f"<tool_response>\n{'<image>' * 16}\n</tool_response>" in prompts[0]


def test_it_opens_no_path_and_fetches_nothing(server, tmp_path):
    picture().save(path := tmp_path / "a.png")
    own_address = f"http://127.0.0.1:{server.port}/health"
    for url in str(path), path.as_uri(), own_address:
        for route, body in (
            (CHAT, {"messages": for_chat(url)}),
            ("/v1/responses", {"input": for_responses(url)}),
        ):
            assert "must be a data: URL" in refusal(server.http.post(route, json=body), 400)
    by_path = {"messages": [user([{"type": "image", "image": str(path)}])]}
    assert "'image'" in refusal(server.http.post(CHAT, json=by_path), 400)
    by_url = [user([{"type": "image", "source": {"type": "url", "url": own_address}}])]
    answer = server.http.post("/v1/messages", json={"messages": by_url, "max_tokens": 1})
    assert answer.status_code == 400
    assert "source.type is 'url'" in answer.text


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (for_chat("data:image/png;base64,aGk="), "is not a JPEG"),
        (for_chat(URL[:302]), "damaged or cut short"),
        (for_chat(URL) * 65, "the limit is 64"),
        ([for_chat(URL)[0] | {"role": "assistant"}], "only a user's or a tool's"),
    ],
)
def test_a_bad_image_is_the_clients_error(server, messages, message):
    assert message in refusal(server.http.post(CHAT, json={"messages": messages}), 400)


def test_only_images_may_take_a_body_over_the_usual_limit(server):
    for route, body in [
        (CHAT, {"messages": for_chat(LARGE_URL)}),
        ("/v1/responses", {"input": for_responses(LARGE_URL)}),
        ("/v1/messages", {"messages": [user([block(LARGE_URL)])], "max_tokens": 1}),
    ]:
        assert server.http.post(route, json=body).status_code == 200
    small = {"messages": for_chat(URL)}
    like_an_image = json.dumps(small | {"metadata": for_chat(LARGE_URL)})
    never_parsed = [character * (MOST_BODY_BYTES + 1) for character in '"1']
    for text in like_an_image, *never_parsed:
        assert "without its images" in refusal(server.http.post(CHAT, content=text), 413)
    huge = b" " * (MOST_BYTES_WITH_IMAGES + 1)
    assert str(MOST_BYTES_WITH_IMAGES) in refusal(server.http.post(CHAT, content=huge), 413)


def test_a_stored_conversations_images_count_against_the_limits(server, monkeypatch):
    later = {"input": "And?", "previous_response_id": server.respond(for_responses(LARGE_URL)).id}
    with monkeypatch.context() as patch:
        patch.setattr(body_reading, "MOST_HELD_BYTES", 100)
        for body in later, {"input": for_responses(LARGE_URL)}:
            assert "too many large" in refusal(server.http.post("/v1/responses", json=body), 429)
    monkeypatch.setattr(body_reading, "MOST_HELD_BYTES", len(LARGE_URL) - MOST_BODY_BYTES)
    monkeypatch.setattr(request_images, "MOST_BYTES_WITH_IMAGES", len(LARGE_URL))
    for _ in range(2):  # A request that has ended holds nothing.
        assert server.http.post("/v1/responses", json=later).status_code == 200
    later["input"] = for_responses(URL)
    assert "images have" in refusal(server.http.post("/v1/responses", json=later), 413)


def test_a_request_holds_its_bytes_until_it_is_answered(server, monkeypatch):
    monkeypatch.setattr(body_reading, "MOST_HELD_BYTES", 2000 + len(URL))
    body = {"input": for_responses(LARGE_URL)}
    may_end = threading.Event()
    sample = step.sample_jobs
    monkeypatch.setattr(step, "sample_jobs", lambda *all: may_end.wait(60) and sample(*all))
    with server.http.stream("POST", "/v1/responses", json=body | {"stream": True}) as first:
        second = server.http.post("/v1/messages/count_tokens", content=json.dumps(body))
        may_end.set()
        assert first.read()
    assert (first.status_code, second.status_code) == (200, 429)


@contextlib.contextmanager
def held_encoder(monkeypatch):
    """Let no image through the encoder during the block. Yield a queue of the images' widths."""
    widths = queue.Queue()
    may_end = threading.Event()
    pixels = Encoder.pixels

    def held(encoder, own):
        widths.put(own.rgb().width)
        assert may_end.wait(60)
        return pixels(encoder, own)

    monkeypatch.setattr(Encoder, "pixels", held)
    try:
        yield widths
    finally:
        may_end.set()


def with_widths(*widths):
    return [user([for_chat(data_url(picture(width)))[0]["content"][0] for width in widths])]


def test_no_number_of_new_images_holds_up_text_or_a_cached_image(server, monkeypatch):
    stored = server.respond(for_responses(URL)).id
    n_requests = 17  # which is more than there are threads to read bodies
    with ThreadPoolExecutor(n_requests) as pool:
        with held_encoder(monkeypatch) as widths:
            # These bodies show no image, but under a new salt the stored one is new.
            later = {"input": "And?", "previous_response_id": stored}
            waiting = [
                pool.submit(server.http.post, "/v1/responses", json=later | {"cache_salt": str(n)})
                for n in range(n_requests)
            ]
            server.wait_for(PLACES, n_requests)
            widths.get(timeout=60)
            assert server.chat(for_chat(URL)).choices
            assert list(server.chat("What is base64?", stream=True))
            assert not any(each.done() for each in waiting)
        assert {each.result().status_code for each in waiting} == {200}


def test_requests_take_turns_at_the_encoder_until_they_disconnect(server, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        with held_encoder(monkeypatch) as widths:
            long = pool.submit(server.chat, with_widths(31, 32))
            assert widths.get(timeout=60) == 31
            short = pool.submit(server.chat, with_widths(41))
            with sending(server.port, raw_request({"messages": with_widths(61, 62)}, CHAT)):
                server.wait_for(PLACES, 3)
            assert server.chat("Hi").choices  # By now the server has read both, and seen one go.
        assert long.result().choices
        assert short.result().choices
    server.wait_for(PLACES, 0)
    assert list(widths.queue) == [41, 32]


def test_keys_and_salts_share_neither_encoded_images_nor_pages(monkeypatch):
    with held_encoder(monkeypatch) as widths:
        pass
    with served(with_vision("llava").folder, "--api-key=a", "--api-key=b") as server:
        found = []
        for key, salt in ("a", ""), ("a", ""), ("b", ""), ("a", "own"), ("b", "own"), ("b", ""):
            body = {"messages": for_chat(URL), "max_tokens": 1, "cache_salt": salt}
            usage = server.http.post(CHAT, json=body, headers={"x-api-key": key}).json()["usage"]
            found.append((widths.qsize(), usage["prompt_tokens_details"]["cached_tokens"]))
    assert found == [(1, 0), (1, 16), (2, 0), (3, 0), (4, 0), (4, 16)]
