"""The settings that decide a batch's results, which its output keeps for `--resume` to compare.

Threads, the batch size, the pool's size, the device and speculation are left out, because they
change a result only by rounding. A job may therefore be finished on another machine.
"""

import hashlib
import json
from argparse import Namespace
from typing import Any

from kvext.adapters import Adapters
from kvext.core import ModelCore
from kvext.errors import shown
from kvext.options import Options
from kvext.saving.generators import first_rotation


def of_run(
    flags: Namespace, core: ModelCore, adapters: Adapters, options: Options
) -> dict[str, Any]:
    """Return the settings as JSON values, each under the name that the command line gives it."""
    by_name = core.adapters_of[adapters]
    selectable = [
        f"{name}={adapter.fingerprint[:16]}"
        for name, adapter in sorted(by_name.items())
        if adapter is not options.adapter
    ]
    applied = [options.adapter.fingerprint[:16]] if options.adapter else []
    return {
        "model": _model_digest(core),
        "dtype": flags.dtype,
        "quantize": flags.quantize,
        "cache-dtype": flags.cache_dtype,
        "adapter": applied + selectable,
        "system": flags.system,
        "raw": flags.raw,
        "max-new-tokens": options.max_new_tokens,
        "max-length": options.max_length,
        "temperature": options.temperature,
        "top-k": options.top_k,
        "top-p": options.top_p,
        "seed": None if options.random_seed == -1 else options.random_seed,
        "stop": sorted(set(options.stop)),
        "json-schema": _digest(options.grammar.text) if options.grammar else None,
    }


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a clause for each setting in which this run differs from the earlier one."""
    if earlier.get("model") != now["model"]:
        return ["another model, whose weights, config or chat template differ"]
    return [
        f"--{name} {_shown(earlier.get(name))}, where this run has {_shown(value)}"
        for name, value in now.items()
        if earlier.get(name) != value
    ]


def _shown(value: Any) -> str:
    return "none" if value in (None, []) else shown(value)


def _model_digest(core: ModelCore) -> str:
    """Hash what makes the model, so that it may be moved, or be named in another way."""
    # The rope's last bits vary from machine to machine, so only a rounded sum of it counts.
    rope = f"{float(first_rotation(core).double().sum()):.5g}"
    templates = {name: template.source for name, template in core.chat.templates.items()}
    search_defaults = core.description.genai.section("search").values
    return _digest([core.fingerprint, rope, core.token_ids.eos, templates, search_defaults])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
