"""Hub ids, against a server on this machine that answers as the hub does."""

import contextlib
import hashlib
import http.server
import json
import logging
import shutil
import threading

import pytest
from huggingface_hub import constants

import kvext
from kvext.cli.main import main
from tests.checkpoints import new_generator, talker, tiny
from tests.loading.gguf_files import write_gguf


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves ROOT/org/repo/revision/path. A revision's commit is the hash of its name."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.outage == "silence":
            return server.is_over.wait()
        if server.outage == "a login page":
            return self.answer(200, b"<html>")
        if server.outage:
            return self.answer(server.outage)
        parts = self.path.partition("?")[0].strip("/").split("/")
        is_listing = parts[0] == "api"
        if is_listing and not server.lists:
            return self.answer(403)
        org, repository, _, revision, *rest = parts[2:] if is_listing else parts
        revision = server.branches.get(revision, revision)
        commits = {commit_of(path.name): path.name for path in server.root.glob("*/*/*")}
        revision = commits.get(revision, revision)
        folder = self.server.root / org / repository / revision
        if repository == "gated":
            return self.answer(401, code="GatedRepo", message="Ask its owners for access.")
        if not folder.parent.exists():
            return self.answer(404, code="RepoNotFound", message="Repository not found")
        if not folder.exists():
            return self.answer(404, code="RevisionNotFound", message=f"Invalid rev id: {revision}")
        if is_listing:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
            files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self.answer(200, json.dumps(files).encode())
        if not (path := folder.joinpath(*rest)).is_file():
            if server.is_mirror:
                return self.answer(403)
            return self.answer(404, code="EntryNotFound", commit=revision)
        if path.name in server.failing:
            status = server.failing[path.name]
            return status and self.answer(status)
        if self.command == "GET":
            server.before_download(path.name)
        self.server.served.add("/".join(rest))
        return self.answer(200, path.read_bytes(), commit=revision)

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=None, message=None, commit=None):
        self.send_response(status)
        headers = {
            "X-Error-Code": code,
            "X-Error-Message": message,
            "Content-Length": str(len(body)),
        }
        headers |= {"ETag": hashlib.sha1(body).hexdigest()}
        headers |= {"X-Repo-Commit": commit and commit_of(commit)}
        for name, value in headers.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 32  # for parallel downloads
    outage = None  # what it gives in place of every answer
    lists = True
    is_mirror = False  # A mirror refuses an absent file, so the cache cannot note its absence.

    def before_download(self, name):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Server(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path / "hub"
        server.served = set()
        server.failing = {}  # a status for each file's name, or None to cut the connection
        server.requests = []
        server.branches = {}
        server.is_over = threading.Event()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_over.set()
        server.shutdown()


def test_a_folder_of_a_revision_is_fetched_alone(hub, capsys):
    talker().edited(hub.root / "org/repo/v2/cpu/int4")
    tiny("llama").edited(hub.root / "org/repo/v2/gpu")
    tiny("llama").edited(hub.root / "org/repo/main/cpu/int4")
    name = "org/repo/cpu/int4"
    for source, revision in (name, "v2"), (kvext.Config(name + "/", revision="v2"), None):
        model = kvext.Model(source, "cpu", "float32", revision=revision)
        talker().assert_exact(new_generator(model, [5, 6]))
    assert kvext.Tokenizer(name, revision="v2").encode("a").tolist() == [100]
    assert main(["generate", name, "a", "--revision=v2", "--max-new-tokens=2"]) == 0
    assert all(file.startswith("cpu/int4/") for file in hub.served)
    assert kvext.Model(name, "cpu").type == "llama"


@pytest.mark.parametrize("status", [None, 503])
@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_side_file_whose_download_fails_is_not_taken_for_absent(hub, name, status, monkeypatch):
    talker().edited(hub.root / "org/repo/main")
    hub.failing[name] = status
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
    with pytest.raises(ValueError, match=f"{name} could not be fetched.*{status or ''}"):
        kvext.Model("org/repo", "cpu")


def assert_loads_the_talker(name="org/repo", **more):
    model = kvext.Model(name, "cpu", "float32", **more)
    talker().assert_exact(new_generator(model, [5, 6]))
    prompt = kvext.Tokenizer(model).apply_chat_template([{"role": "user", "content": "a"}])
    assert prompt == "<s>user:a</s><s>"


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("outage", ["no server", "silence", "a login page", 429, 503])
def test_a_cached_model_loads_without_retries_in_an_outage(
    hub, outage, is_mirror, monkeypatch, caplog
):
    talker().edited(hub.root / "org/repo/main")
    hub.is_mirror = is_mirror
    hub.lists = False
    assert_loads_the_talker()
    hub.requests.clear()
    hub.outage = outage
    if outage == "no server":
        hub.shutdown()
        hub.socket.close()
    if outage == "silence":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    # The library logs each retry, and keeps its log to itself unless it is told otherwise.
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    assert_loads_the_talker()
    assert "Retrying" not in caplog.text
    assert len(hub.requests) <= 1
    assert caplog.text.count("The hub is out of reach, so its cache is used") == 1


def test_offline_mode_sends_nothing_and_warns_of_nothing(hub, monkeypatch, caplog):
    talker().edited(hub.root / "org/repo/v2/cpu")
    assert_loads_the_talker("org/repo/cpu", revision="v2")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in "v2", commit_of("v2"):
        assert_loads_the_talker("org/repo/cpu", revision=revision)
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE"):
        kvext.Model("org/repo/cpu", "cpu")
    assert not hub.requests
    assert "out of reach" not in caplog.text


def test_a_shard_that_the_cache_lacks_in_an_outage_is_named(hub, tmp_path):
    tiny("llama", shard_size="50KB").edited(hub.root / "org/repo/main")
    kvext.Model("org/repo", "cpu")
    [shard] = tmp_path.glob("cache/*/snapshots/*/model-00002-*")
    shard.unlink()
    hub.outage = 503
    with pytest.raises(ValueError, match=f"{shard.name} could not .* out of reach: .*503"):
        kvext.Model("org/repo", "cpu")


def test_a_push_during_a_load_shows_only_in_the_next_load(hub):
    talker().edited(hub.root / "org/repo/old")
    tiny("llama").edited(hub.root / "org/repo/new")
    hub.branches["main"] = "old"
    hub.lists = False
    hub.before_download = lambda name: name == "config.json" or hub.branches.update(main="new")
    assert_loads_the_talker()
    assert hub.branches["main"] == "new"
    tiny("llama").assert_exact(new_generator(kvext.Model("org/repo", "cpu", "float32"), [5, 6]))


def test_a_second_load_makes_only_the_requests_that_find_the_commit(hub):
    talker().edited(hub.root / "org/repo/main")
    assert_loads_the_talker()
    hub.requests.clear()
    assert_loads_the_talker()
    assert set(hub.requests) == {"/org/repo/resolve/main/config.json"}


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_shards_download_in_parallel(hub, kind):
    (folder := hub.root / "org/repo/main").mkdir(parents=True)
    if kind == "gguf":
        checkpoint = write_gguf(folder / "m.gguf", "llama", split_max_tensors=7)
        name = f"org/repo/{min(folder.glob('*.gguf')).name}"
    else:
        checkpoint = tiny("llama", shard_size="50KB").edited(folder)
        name = "org/repo"
    both_asked_for = threading.Barrier(2)
    met = []

    def wait_for_the_other(file):
        if "-00002-of-" in file or "-00003-of-" in file:
            with contextlib.suppress(threading.BrokenBarrierError):
                met.append(both_asked_for.wait(timeout=60))

    hub.lists = False
    hub.before_download = wait_for_the_other
    checkpoint.assert_exact(new_generator(kvext.Model(name, "cpu", "float32"), [5, 6]))
    assert len(met) == 2


def test_an_index_cannot_make_a_shard_of_a_file_outside_the_folder(hub):
    folder = tiny("llama", shard_size="50KB").edited(hub.root / "org/repo/main/sub").folder
    index = {"weight_map": {"a": "../a.safetensors", "b": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="lies outside the model's folder"):
        kvext.Model("org/repo/sub", "cpu")
    assert not [path for path in hub.requests if path.endswith("/a.safetensors")]


def test_an_id_may_go_on_to_a_split_gguf_file(hub):
    (folder := hub.root / "org/repo/main/small").mkdir(parents=True)
    checkpoint = write_gguf(folder / "m.gguf", "llama", split_max_tensors=11)
    model = kvext.Model("org/repo/small/m-00001-of-00002.gguf", "cpu", "float32")
    checkpoint.assert_exact(new_generator(model, [5, 6]))


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("root_config", [None, "{}", "the model's"])
def test_a_downloads_root_lists_the_models_in_it(hub, is_local, root_config):
    root = hub.root / "org/repo/main"
    (tiny("llama").edited(root / "cpu/int4").folder / "config.json").rename(
        root / "cpu/int4/genai_config.json"
    )
    tiny("llama").edited(root / "gpu")
    (root / "small.gguf").touch()
    if root_config == "{}":
        (root / "config.json").write_text("{}")
    elif root_config:
        shutil.copy(root / "gpu/config.json", root)
    name = str(root) if is_local else "org/repo"
    listing = f"models in it:\n  {name}/cpu/int4\n  {name}/gpu\n  {name}/small.gguf$"
    for opener in kvext.Model, kvext.Tokenizer:
        with pytest.raises(ValueError, match=listing):
            opener(name)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("org/gated", None, "Cannot access gated repo.*Ask its owners"),
        ("org/absent/sub", None, "Repository Not Found"),
        ("org/repo", "v9", "Revision Not Found"),
        ("org/repo/absent.gguf", None, "absent.gguf could not be fetched.*Entry Not Found"),
    ],
)
def test_the_hubs_own_explanation_is_kept(hub, name, revision, message):
    (hub.root / "org/repo/main").mkdir(parents=True)
    with pytest.raises(ValueError, match=message):
        kvext.Model(name, revision=revision)


def test_a_revision_that_would_do_nothing_is_refused():
    folder = talker().folder
    for source in folder, kvext.Config(folder), talker().load():
        with pytest.raises(ValueError, match="revision is 'v2', but"):
            kvext.Tokenizer(source, revision="v2")
    with pytest.raises(ValueError, match="no model folder"):
        kvext.Model("org/repo/../other")
