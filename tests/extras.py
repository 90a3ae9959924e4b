"""The packages that a bare GPU machine may lack. As a pytest plugin, this skips what needs one."""

import pytest

# They are kvext's extras, the line editor of its chat, and the clients and peers of its tests.
MAY_BE_MISSING = (
    *("gguf", "llguidance", "ray", "prompt_toolkit", "PIL"),
    *("jsonschema", "prometheus_client", "pydantic", "sse_starlette", "starlette", "uvicorn"),
    *("anthropic", "openai", "onnxruntime_genai"),
)


def _skip_if_missing(error):
    cause = error
    while cause:
        if isinstance(cause, ModuleNotFoundError):
            package = (cause.name or "").partition(".")[0]
            if package in MAY_BE_MISSING:
                pytest.skip(f"needs {package}, which is not installed")
        cause = cause.__cause__


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_missing(error)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ImportError as error:
        _skip_if_missing(error)
        raise


pytest_runtest_setup = pytest_runtest_call
