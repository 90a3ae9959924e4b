"""`kvext serve`: loads a model, and serves it over HTTP until it is told to stop."""

import ipaddress
import logging
import os
import re
import socket
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from kvext.adapters import Adapters
from kvext.arguments import batch_options, with_arguments, with_speculation
from kvext.checks import checked_int
from kvext.cli.flags import (
    load_model,
    named_adapters,
    search_options,
    speculative_options,
    system_messages,
)
from kvext.cli.terminal import report
from kvext.core import ModelCore
from kvext.errors import InputError, import_extra, shown
from kvext.options import Options
from kvext.system import console

if TYPE_CHECKING:
    from kvext.server.running import Server

_OPENAI_DEFAULTS: dict[str, Any] = {
    "top_k": 0,
    "top_p": 1,
    "repetition_penalty": 1,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "context_overflow": "error",
}
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_NEEDED = "jsonschema llguidance prometheus_client pydantic sse_starlette starlette uvicorn"


def run(flags: Namespace) -> int:
    # Listen first, so that a port that is in use is reported before any download.
    with listen(flags) as listener:
        server = new_server(flags, listener)
        requests = logging.getLogger("kvext.requests")
        requests.addHandler(logging.StreamHandler())
        requests.setLevel(logging.INFO)
        console.on_stop_signals(server.stop)
        server.run()
    return 0


def listen(flags: Namespace) -> socket.socket:
    port = checked_int("--port", flags.port, high=65535)
    try:
        family, *_, address = socket.getaddrinfo(flags.host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {flags.host} port {port}: {error.strerror}") from None
    # Each token is a small packet, which should not wait for the next.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def new_server(flags: Namespace, listener: socket.socket) -> "Server":
    for module in _NEEDED.split():
        import_extra(module, "serve")
    from kvext.server.guards import Guards
    from kvext.server.running import Server
    from kvext.server.service import Service

    keys = _checked_keys(flags)
    host, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    if not (keys or is_loopback or flags.no_api_key):
        raise InputError(
            f"whoever can reach {host} could use this server: give --api-key, or else --no-api-key"
        )
    origins = list(map(_checked_origin, flags.cors_origin))
    guards = Guards(keys, origins, flags.host.lower() if is_loopback else None)
    most_replies = checked_int("--max-queue", flags.max_queue, low=1)
    names = flags.served_model_name or [flags.model]
    if "" in names:
        raise InputError("--served-model-name is empty")
    paths = named_adapters(flags.adapter)
    for name in names:
        if name in paths:
            raise InputError(f"--adapter has the name {name}, which is the model's")

    model = load_model(flags)
    core = model.core
    adapters = Adapters(model)
    defaults = with_speculation(
        core, _default_options(core, flags), speculative_options(flags, model)
    )
    models = dict.fromkeys(names, defaults)
    for name, path in paths.items():
        adapters.load(path, name)
        models[name] = with_arguments(core, defaults, {"adapter": (adapters, name)})
    service = Service(core, models, system_messages(flags), flags.max_new_tokens, most_replies)
    server = Server(service, listener, guards)
    url_host = f"[{host}]" if ":" in host else host
    report(f"kvext: serving {names[0]} at http://{url_host}:{port}/v1")
    return server


def _checked_keys(flags: Namespace) -> list[str]:
    """Return the API keys. Refuse an empty one, which most likely comes from an unset variable."""
    if flags.no_api_key:
        return []
    from_environment = [os.environ["KVEXT_API_KEY"]] if "KVEXT_API_KEY" in os.environ else []
    keys = [key.strip() for key in flags.api_key or from_environment]
    if not all(key and key.isprintable() and key.isascii() for key in keys):
        raise InputError(
            "--api-key or KVEXT_API_KEY is set, but must be printable ASCII, not empty"
        )
    return keys


def _checked_origin(given: str) -> str:
    """Return an origin as a browser spells it."""
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise InputError(
            f"--cors-origin is {shown(given)}, but must be * or a scheme and a host with no path, "
            f"such as http://localhost:3000"
        )
    default_port = ":443" if origin.startswith("https:") else ":80"
    return origin.removesuffix(default_port)


def _default_options(core: ModelCore, flags: Namespace) -> Options:
    """Return OpenAI's defaults and the flags, in place of any defaults that the model has."""
    core.codec  # noqa: B018  (This raises now if the model has no tokenizer.)
    options = batch_options(core, _OPENAI_DEFAULTS | search_options(flags))
    rows = core.runtime.rows
    if any(rows.windows) or rows.snapshot_pages:
        return options
    # With this limit, a reply that outgrows the pool ends by its length, and not with an error.
    n_fitting = max(rows.pool.capacity // rows.n_groups * rows.page_size, 1)
    return with_arguments(core, options, {"max_length": min(options.max_length, n_fitting)})
