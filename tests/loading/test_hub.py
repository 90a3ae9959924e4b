"""Hub ids, against a server on this machine that answers as the hub does."""

import hashlib
import http.server
import json
import shutil
import threading

import pytest
from huggingface_hub import constants

import kvext
from kvext.cli.main import main
from tests.checkpoints import new_generator, talker, tiny
from tests.loading.gguf_files import write_gguf


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves ROOT/org/repo/revision/path."""

    def do_GET(self):
        parts = self.path.partition("?")[0].strip("/").split("/")
        is_listing = parts[0] == "api"
        org, repository, _, revision, *rest = parts[2:] if is_listing else parts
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
            return self.answer(404, code="EntryNotFound", commit=revision)
        if path.name in self.server.cut_off:
            return None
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
        headers |= {"X-Repo-Commit": commit and hashlib.sha1(commit.encode()).hexdigest()}
        for name, value in headers.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.served, server.cut_off = tmp_path / "hub", set(), set()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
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


def test_a_side_file_whose_download_is_cut_off_is_not_taken_for_absent(hub, monkeypatch):
    talker().edited(hub.root / "org/repo/main")
    hub.cut_off.add("generation_config.json")
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
    with pytest.raises(ValueError, match=r"generation_config\.json could not be fetched"):
        kvext.Model("org/repo", "cpu")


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
