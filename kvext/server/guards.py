"""Decides who may use the server: by the host that they name, their web page and their API key."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers

from kvext.errors import shown
from kvext.server.refusals import Refusal
from kvext.server.service import Client

_PORT = re.compile(r":\d+$")


class Guards:
    """Checks a request's headers."""

    def __init__(self, keys: Sequence[str], origins: Sequence[str], local_host: str | None) -> None:
        """Take the API keys, and the origins of the web pages that may send requests.

        `local_host` is the name given for the address to listen on, if that address is loopback.
        """
        self.origins = origins
        self._clients = [Client(key) for key in dict.fromkeys(keys)]
        self._anyone = Client("")
        self._local_host = local_host

    def check_site(self, headers: Headers) -> None:
        """Refuse a request that a foreign web page has made the user's browser send.

        A browser names the page in `Origin`. A page can also have its own domain resolve to the
        loopback address, and then only `Host` gives it away.
        """
        host = headers.get("host", "localhost").lower()
        if self._local_host is not None and not self._is_own(host):
            raise Refusal(403, f"Host is {shown(host)}, but this server answers only as localhost")
        origin = headers.get("origin")
        if origin is None or origin in self.origins or "*" in self.origins:
            return
        if self._local_host is None or origin != f"http://{host}":
            raise Refusal(403, f"Origin is {shown(origin)}, which no --cors-origin names")

    def client(self, headers: Headers) -> Client:
        """Return the client whose key the request has, in OpenAI's header or in Anthropic's."""
        if not self._clients:
            return self._anyone
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            for client in self._clients:
                if hmac.compare_digest(given.strip().encode("latin-1"), client.key.encode()):
                    return client
        raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")

    def _is_own(self, host: str) -> bool:
        # A proxy that serves an allowed page passes that page's host on.
        if any(origin.partition("://")[2] == host for origin in self.origins):
            return True
        name = _PORT.sub("", host).strip("[]")
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name in ("localhost", self._local_host)
