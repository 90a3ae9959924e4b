"""`kvext serve`"""

import ipaddress
import os
import socket
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from kvext.adapters import Adapters
from kvext.checks import checked_int
from kvext.cli.flags import load_model, named_adapters, search_options, system_messages
from kvext.cli.terminal import report
from kvext.core import ModelCore
from kvext.errors import InputError, import_extra
from kvext.model import core_of
from kvext.scheduling.prompts import Terms
from kvext.system import console

if TYPE_CHECKING:
    from kvext.server.running import Server

_IDLE_TOKENS = 32768  # of finished conversations, kept for their next turns
_NEEDED = "jsonschema llguidance prometheus_client pydantic sse_starlette starlette uvicorn"


def run(flags: Namespace) -> int:
    with listen(flags) as listener:  # first, so that a port in use is reported before a download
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
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # a token is a small packet
    return listener


def new_server(flags: Namespace, listener: socket.socket) -> "Server":
    for module in _NEEDED.split():
        import_extra(module, "serve")
    from kvext.server.running import Server
    from kvext.server.service import Service

    key, most_replies = _key(flags), checked_int("--max-queue", flags.max_queue, low=1)
    paths = named_adapters(flags.adapter)
    if flags.model in paths:
        raise InputError(f"--adapter has the name {flags.model}, which is the model's")
    model = load_model(flags)
    terms, adapters = _usual_terms(core_of(model), flags), Adapters(model)
    models = {flags.model: terms}
    for name, path in paths.items():
        adapters.load(path, name)
        models[name] = terms.updated({"adapter": (adapters, name)})
    terms.setup.runtime.keep_idle(_IDLE_TOKENS)
    server = Server(Service(models, flags.max_new_tokens, most_replies), listener, key)
    host, port = listener.getsockname()[:2]
    if not (key or ipaddress.ip_address(host).is_loopback):
        report(f"kvext: warning: whoever can reach {host} can use this server: set --api-key")
    report(
        f"kvext: serving {flags.model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    )
    return server


def _key(flags: Namespace) -> str | None:
    """An empty one is refused: it is more likely an unset shell variable than a wish for none."""
    key: str | None = os.environ.get("KVEXT_API_KEY") if flags.api_key is None else flags.api_key
    if key is not None and not (key.strip() and key.strip().isprintable() and key.isascii()):
        raise InputError(
            "--api-key or KVEXT_API_KEY is set, but must be printable ASCII, not empty"
        )
    return key and key.strip()


def _usual_terms(model: ModelCore, flags: Namespace) -> Terms:
    """OpenAI's defaults, in place of any that an exported folder has."""
    model.codec  # noqa: B018  (raises now if the model has no tokenizer)
    options = {"top_k": 0, "top_p": 1, "repetition_penalty": 1, "min_length": 0}
    options |= {"num_beams": 1, "num_return_sequences": 1, "no_repeat_ngram_size": 0}
    options |= {} if flags.batch_size is None else {"batch_size": flags.batch_size}
    terms = Terms.of_call(model, options | search_options(flags) | {"context_overflow": "error"})
    rows = model.runtime.rows
    if not (any(rows.windows) or rows.snapshot_pages):
        # A reply that outgrows the pool then ends by its length, and not with an error.
        fitting = max(rows.pool.capacity // rows.n_groups * rows.page_size, 1)
        terms = terms.updated({"max_length": min(terms.setup.options.max_length, fitting)})
    return replace(terms, system=tuple(system_messages(flags)))
