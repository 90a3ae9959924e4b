"""The three chat routes take images, but only those that a request itself holds."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvext.server import body_reading
from kvext.server.body_reading import MOST_BODY_BYTES, MOST_BYTES_WITH_IMAGES
from kvext.vision.encoder import Encoder
from tests.server.serving import refusal, served, user
from tests.vision.models import asking, data_url, picture, with_vision

CHAT = "/v1/chat/completions"
URL = data_url(picture())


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


def test_only_images_may_take_a_body_over_the_usual_limit(server, monkeypatch):
    large = {"messages": for_chat(URL.rstrip("=") + "AAAA" * (MOST_BODY_BYTES // 4))}
    large["messages"][0]["content"][0]["image_url"]["url"] += "A" * URL.count("=")
    assert server.http.post(CHAT, json=large).status_code == 200
    padded = json.dumps({"messages": for_chat(URL)}) + " " * MOST_BODY_BYTES
    assert "without its images" in refusal(server.http.post(CHAT, content=padded), 413)
    huge = b" " * (MOST_BYTES_WITH_IMAGES + 1)
    assert str(MOST_BYTES_WITH_IMAGES) in refusal(server.http.post(CHAT, content=huge), 413)
    monkeypatch.setattr(body_reading, "MOST_HELD_BYTES", 100)
    assert "too many large bodies" in refusal(server.http.post(CHAT, json=large), 429)
    monkeypatch.setattr(body_reading, "MOST_HELD_BYTES", len(json.dumps(large)) - MOST_BODY_BYTES)
    assert server.http.post(CHAT, json=large).status_code == 200


def test_other_requests_run_while_images_are_encoded(server, monkeypatch):
    server.chat(for_chat(URL))
    has_started, may_end = threading.Event(), threading.Event()
    vectors = Encoder.vectors

    def stalled(*arguments):
        has_started.set()
        assert may_end.wait(60)
        return vectors(*arguments)

    monkeypatch.setattr(Encoder, "vectors", stalled)
    with ThreadPoolExecutor(5) as pool:
        try:
            # An image that another tenant has sent is encoded again, or its speed would tell.
            waiting = [pool.submit(server.chat, for_chat(URL), extra_body={"cache_salt": "a"})]
            assert has_started.wait(60)
            assert server.chat(for_chat(URL)).choices
            for seed in range(10, 14):
                waiting.append(pool.submit(server.chat, for_chat(data_url(picture(seed=seed)))))
            assert list(server.chat("Hi", stream=True))
            assert not any(each.done() for each in waiting)
        finally:
            may_end.set()
        assert all(each.result().choices for each in waiting)
