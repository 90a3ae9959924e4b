"""A server on loopback, in this process, and small models that say what they are told."""

import contextlib
import functools
import json
import socket
import threading
import time

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

import kvext
from kvext.cli import serve
from kvext.cli.main import new_parser
from kvext.sampling.inputs import Sample
from kvext.search import step
from tests.checkpoints import EOS, new_folder, talker

TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
# This one shows reasoning, and opens it unless that is turned off.
THINKER = (
    "{% for m in messages %}<s>{{ m.role }}:{{ '(' + m.reasoning_content + ')' "
    "if m.reasoning_content }}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}"
    "<s>{{ '<think>' if enable_thinking is not false }}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Served:
    def __init__(self, server, port, name, key):
        self.server, self.port, self.name = server, port, name
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def script(self, monkeypatch, text):
        """Make the model write that text, which any grammar must allow.

        Return a list that gains each request's prompt, as text.
        """
        tokenizer = kvext.Tokenizer(self.name)
        tokenizer.update_options(skip_special_tokens="false")
        tokens = [*tokenizer.encode(text).tolist(), EOS]
        prompts = []

        def scripted(jobs, logits, allowed):
            samples = {}
            for job in jobs:
                if not job.reply.tokens:
                    prompts.append(tokenizer.decode(job.sequence.tokens.tolist()))
                token = tokens[len(job.reply.tokens)]
                assert job.sequence not in allowed or allowed[job.sequence][token]
                samples[job] = [Sample(token)]
            return samples

        monkeypatch.setattr(step, "sample_jobs", scripted)
        return prompts

    def respond(self, given="Hi", **fields):
        return self.client.responses.create(input=given, **{"model": self.name} | fields)

    def message(self, messages="Hi", **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        usual = {"model": self.name, "max_tokens": 200}
        return self.anthropic.messages.create(messages=messages, **usual | fields)

    def chat(self, messages="Hi", **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        usual = {"model": self.name, "max_tokens": 8, "temperature": 0}
        return self.client.chat.completions.create(messages=messages, **usual | fields)

    def complete(self, prompt="Once", **fields):
        usual = {"model": self.name, "max_tokens": 8, "temperature": 0}
        client = self.client
        if fields.get("echo") and "logprobs" in fields:
            # As at OpenAI, the first token's entries are null, which the client's types leave out.
            client = client.copy(_extra_kwargs={"_strict_response_validation": False})
        return client.completions.create(prompt=prompt, **usual | fields)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for f in families for s in f.samples if s.name == f"kvext_{name}")

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, (name, self.metric(name))
            time.sleep(0.005)


@contextlib.contextmanager
def served(folder, *flags, key="none"):
    usual = ["--port=0", "--device=cpu", "--dtype=float32"]
    options = new_parser().parse_args(["serve", str(folder), *usual, *flags])
    with serve.listen(options) as listener:
        server = serve.new_server(options, listener)
        own = Served(server, listener.getsockname()[1], str(folder), key)
        (thread := threading.Thread(target=server.run)).start()
        try:
            with own.http, own.client, own.anthropic:
                yield own
        finally:
            server.stop()
            server.stop()
            thread.join()


@contextlib.contextmanager
def sending(port, data):
    """Yield the socket of a client that sends those bytes, and reads only if it is made to."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", port))
        connection.sendall(data)
        yield connection


def raw_request(body, path="/v1/completions"):
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
    return (head + text).encode()


def refusal(response, status):
    """Return the message of an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def call_text(city):
    return f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'


def user(content):
    return {"role": "user", "content": content}


def ids(text):
    """In `talker`'s vocabulary."""
    return [3 + ord(letter) for letter in text]


@functools.cache
def with_template(template, special=()):
    """`talker`, with those special tokens in place of some control characters."""
    folder = talker().edited(new_folder()).folder
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = definition["model"]["vocab"], definition["added_tokens"]
    for code, spelling in enumerate(special, 14):
        vocabulary[spelling] = vocabulary.pop(chr(code))
        added.append(added[0] | {"id": vocabulary[spelling], "content": spelling})
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "chat_template.jinja").write_text(template)
    return folder
