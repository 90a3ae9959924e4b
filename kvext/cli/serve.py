"""`kvext serve`: loads a model, and serves it over HTTP until it is told to stop."""

import ipaddress
import socket
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from kvext.adapters import Adapters
from kvext.arguments import batch_options, with_arguments
from kvext.checks import checked_int
from kvext.cli.flags import load_model, named_adapters, search_options, system_messages
from kvext.cli.terminal import report
from kvext.core import ModelCore
from kvext.errors import InputError, import_extra
from kvext.options import Options
from kvext.system import console

if TYPE_CHECKING:
    from kvext.server.running import Server

_IDLE_TOKENS = 32768  # how many tokens of finished conversations stay cached for their next turns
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
_NEEDED = "jsonschema llguidance prometheus_client pydantic sse_starlette starlette uvicorn"


def run(flags: Namespace) -> int:
    # Listen first, so that a port that is in use is reported before any download.
    with listen(flags) as listener:
        server = new_server(flags, listener)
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
    from kvext.server.running import Server
    from kvext.server.service import Service

    key = _checked_key(flags.api_key)
    most_replies = checked_int("--max-queue", flags.max_queue, low=1)
    paths = named_adapters(flags.adapter)
    if flags.model in paths:
        raise InputError(f"--adapter has the name {flags.model}, which is the model's")
    model = load_model(flags)
    core = model.core
    adapters = Adapters(model)
    defaults = _default_options(core, flags)
    models = {flags.model: defaults}
    for name, path in paths.items():
        adapters.load(path, name)
        models[name] = with_arguments(core, defaults, {"adapter": (adapters, name)})
    core.runtime.keep_idle(_IDLE_TOKENS)
    service = Service(core, models, system_messages(flags), flags.max_new_tokens, most_replies)
    server = Server(service, listener, key)
    host, port = listener.getsockname()[:2]
    if not (key or ipaddress.ip_address(host).is_loopback):
        report(f"kvext: warning: whoever can reach {host} can use this server: set --api-key")
    url_host = f"[{host}]" if ":" in host else host
    report(f"kvext: serving {flags.model} at http://{url_host}:{port}/v1")
    return server


def _checked_key(key: str | None) -> str | None:
    """Return the API key. Refuse an empty one, which most likely comes from an unset variable."""
    if key is None:
        return None
    key = key.strip()
    if not (key and key.isprintable() and key.isascii()):
        raise InputError(
            "--api-key or KVEXT_API_KEY is set, but must be printable ASCII, not empty"
        )
    return key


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
