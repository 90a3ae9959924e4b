"""Who may use the server, and what one client can learn of another."""

from unittest.mock import Mock

import pytest

from kvext.cli import serve
from kvext.cli.main import new_parser
from kvext.errors import InputError
from tests.checkpoints import talker
from tests.server.serving import refusal, served

CHAT = "/v1/chat/completions"
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def server():
    flags = "--api-key=a", "--api-key=b", f"--cors-origin={PAGE.upper()}:443/"
    with served(talker().folder, *flags, key="a") as own:
        yield own


@pytest.mark.parametrize("by_flag", [True, False])
def test_every_route_but_health_needs_the_key(by_flag, monkeypatch):
    monkeypatch.setenv("KVEXT_API_KEY", "other" if by_flag else "sesame")
    with served(talker().folder, *["--api-key=sesame"] * by_flag, key="sesame") as server:
        assert server.http.get("/health").status_code == 200
        for key in None, b"Bearer other", b"Basic sesame", b"Bearer \xff":
            for path in "/metrics", "/v1/models", CHAT, "/v1/responses", "/health/", "/none":
                refusal(server.http.get(path, headers={"Authorization": key} if key else {}), 401)
        assert server.http.post("/v1/messages", headers={"x-api-key": ""}).status_code == 401
        assert server.chat().choices


def test_beyond_loopback_it_starts_only_with_a_key_or_the_flag_for_none():
    def start(host, *flags):
        options = new_parser().parse_args(["serve", str(talker().folder), *flags])
        return serve.new_server(options, Mock(getsockname=Mock(return_value=(host, 1))))

    for host in "0.0.0.0", "::":
        with pytest.raises(InputError, match="--api-key, or else --no-api-key"):
            start(host)
    assert start("0.0.0.0", "--api-key=a")
    assert start("0.0.0.0", "--no-api-key")
    assert start("::1")


def test_a_foreign_host_or_origin_is_refused(server):
    def status(**headers):
        return server.http.get("/health", headers=headers).status_code

    for host in "localhost", "LOCALHOST:1", "127.0.0.2:8000", "[::1]:8000", "app.example":
        assert status(host=host) == 200
    for host in "other.example", "localhost.example", "127.0.0.1.example:80", "a@localhost", "":
        assert status(host=host) == 403
    for origin in "https://other.example", "null", "http://localhost:3000", f"{PAGE}.example":
        assert status(origin=origin) == 403
    assert status(origin=f"http://127.0.0.1:{server.port}") == 200


def test_a_listed_page_gets_in_and_can_read_errors(server):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    preflight = server.http.options(CHAT, headers={"origin": PAGE, **asking})
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "x-api-key"
    for key, status in ("a", 200), ("c", 401):
        response = server.http.get("/v1/models", headers={"origin": PAGE, "x-api-key": key})
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == PAGE
    refusal(server.http.options(CHAT, headers={"origin": "https://other.example", **asking}), 403)


def test_keys_and_salts_share_no_page(server):
    def n_cached(key, **fields):
        body = {"prompt": "a secret " * 9, "max_tokens": 1, **fields}
        response = server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    tenants = [("a", {}), ("b", {}), ("a", {"cache_salt": "x"}), ("b", {"cache_salt": "x"})]
    assert [n_cached(key, **fields) for key, fields in tenants] == [0] * 4
    assert [n_cached(key, **fields) for key, fields in tenants] == [80] * 4
    # Scoring a prompt takes a row of its own, which must have the salt too.
    n_cached("a", prompt="b" * 81, echo=True, logprobs=0)
    assert (n_cached("b", prompt="b" * 81), n_cached("a", prompt="b" * 81)) == (0, 80)
