import fcntl
import os
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate
from pathlib import Path

import pytest
from engine.chat_tools import QUESTION, chat_probe
from engine.mock_hub import MODEL, MockHub
from engine.model_tools import answer, complaint, probe, tokenize
from reference.tiny_models import fingerprint

WEIGHTS = "model.safetensors"
FOLDER = "models--owner--tiny"


@pytest.fixture
def hub(tiny_models, tmp_path, monkeypatch):
    """The only hub that commands can reach, with an empty home directory."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with closing(MockHub(tiny_models["qwen2"])) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def resolve(build_dir, hub):
    return lambda model=MODEL, **variables: probe(build_dir, "resolve", model, env=os.environ | variables)


def files_of(result):
    return {path.name: path.read_bytes() for path in Path(answer(result)).iterdir()}


def partial_of(hub, cache):
    return cache / FOLDER / "blobs" / f"{hub.etag(WEIGHTS)}.incomplete"


def hugging_face_download(hub, **variables):
    """In a process of its own, since huggingface_hub reads its variables on import."""
    script = f"from huggingface_hub import hf_hub_download as get\nfor f in {[*hub.files]}: print(get({MODEL!r}, f))"
    variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    return [Path(line) for line in output.splitlines()]


def test_a_download_is_usable_by_huggingface_hub_and_needs_no_network_again(resolve, hub):
    assert files_of(resolve()) == hub.files
    hub.requests.clear()
    assert files_of(resolve()) == files_of(resolve(HF_HUB_OFFLINE="1")) == hub.files
    assert {path.name: path.read_bytes() for path in hugging_face_download(hub, HF_HUB_OFFLINE="1")} == hub.files
    assert not hub.requests
    hugging_face_download(hub)
    assert {request.method for request in hub.requests if request.name in hub.files} == {"HEAD"}


def test_a_plan_fetches_only_the_config_and_the_rest_can_follow(hub, helixkv, resolve):
    flags = ["--model", MODEL, "--hardware=h100", "--context=1k", "--gpus=1", "--batch=1"]
    assert f"serve --model {MODEL} " in helixkv.run("plan", "helix", *flags, env={"HF_HOME": "hf"}).stdout
    assert {request.name for request in hub.requests if request.name in hub.files} == {"config.json"}
    assert files_of(resolve(HF_HOME="hf")) == hub.files


def test_what_huggingface_hub_downloaded_is_used(resolve, hub):
    snapshot = hugging_face_download(hub)[0].parent
    hub.requests.clear()
    assert answer(resolve()) == str(snapshot)
    assert not hub.requests


def test_a_sharded_model_has_the_fingerprint_of_its_directory(build_dir, resolve, hub, tiny_models):
    hub.files = {path.name: path.read_bytes() for path in tiny_models["llama3"].iterdir()}
    hub.files["generation_config.json"] = b"{}"
    assert files_of(resolve()) == hub.files
    assert answer(probe(build_dir, "namespace", MODEL))["fingerprint"] == fingerprint(tiny_models["llama3"])


def test_tokenize_fetches_the_tokenizer_and_the_rest_follows_from_one_commit(build_dir, resolve, hub, cache):
    assert answer(tokenize(build_dir, MODEL, "x"))["token_ids"] == [ord("x")]
    assert {request.name for request in hub.requests if request.name in hub.files} == {"tokenizer.json"}
    assert "tokenizer_config.json" in {request.name for request in hub.requests}
    hub.commit = "2" * 40
    hub.requests.clear()
    assert files_of(resolve()) == hub.files
    assert (cache / FOLDER / "refs/main").read_text() == hub.commit
    assert {request.name for request in hub.requests if request.method == "GET"} == {"config.json", WEIGHTS}


CHAT_FILES = {"tokenizer_config.json": b"{}", "chat_template.jinja": b"x"}


def chat(build_dir):
    return chat_probe(build_dir, [{"messages": [QUESTION]}], "chat", MODEL)[0]


def test_the_chat_template_comes_with_the_weights(build_dir, resolve, hub):
    hub.files |= CHAT_FILES
    assert files_of(resolve()) == hub.files
    hub.requests.clear()
    assert chat(build_dir)["tokens"] == [ord("x")]
    assert not hub.requests


def test_a_cache_without_the_chat_template_runs_and_gains_it_from_its_own_commit(build_dir, resolve, hub, cache):
    answer(resolve())
    hub.files |= CHAT_FILES
    hub.requests.clear()
    answer(resolve())
    assert not hub.requests
    cached_commit, hub.commit = hub.commit, "2" * 40
    assert "chat template cannot be read" in chat(build_dir)["error"]
    assert (cache / FOLDER / "refs/main").read_text() == cached_commit
    hub.commit = cached_commit
    assert chat(build_dir)["tokens"] == [ord("x")]


def test_a_deleted_blob_is_fetched_again(resolve, hub):
    (Path(answer(resolve())) / WEIGHTS).resolve().unlink()
    assert "lacks its weights" in complaint(resolve(HF_HUB_OFFLINE="true"))
    assert files_of(resolve()) == hub.files


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"XDG_CACHE_HOME": "xdg"}, "xdg/huggingface/hub"),
        ({"XDG_CACHE_HOME": "xdg", "HF_HOME": "~/home"}, "home/hub"),
        ({"HF_HOME": "home", "HF_HUB_CACHE": "models"}, "models"),
    ],
)
def test_variables_move_the_cache(resolve, hub, tmp_path, variables, folder):
    assert Path(answer(resolve(**variables))).resolve() == tmp_path / folder / FOLDER / "snapshots" / hub.commit


@pytest.mark.parametrize(("variables", "token"), [({}, "from-file"), ({"HF_TOKEN": "given"}, "given")])
def test_the_token_goes_to_the_hub_alone(resolve, hub, cache, variables, token):
    cache.mkdir(parents=True)
    (cache.parent / "token").write_text("from-file\r\n")
    answer(resolve(**variables))
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("hub", f"Bearer {token}"), ("storage", None)}


@pytest.mark.parametrize(
    ("faults", "first_bytes"),
    [
        (["cut"] * 6, [0, 1000, 2000, 3000, 4000, 5000, 6000]),
        (["cut", 503], [0, 1000, 1000]),
        (["cut", "ignore range"], [0, 1000]),
        (["stall"], [0, 1000]),
    ],
)
def test_a_broken_download_resumes_within_the_run(resolve, hub, faults, first_bytes):
    hub.faults = list(faults)
    start = time.monotonic()
    assert files_of(resolve(HF_HUB_DOWNLOAD_TIMEOUT="2")) == hub.files
    assert time.monotonic() - start < 25  # the mock ends a stall after 30
    assert hub.weight_downloads() == [f"bytes={first}-" if first else None for first in first_bytes]


@pytest.mark.parametrize(("faults", "words"), [([503] * 4, "HTTP 503"), (["wrong range"], "wrong part")])
def test_a_broken_download_resumes_in_the_next_run(resolve, hub, cache, faults, words):
    hub.faults = ["cut", *faults]
    result = resolve()
    assert result.returncode == 1
    assert words in result.stderr.decode()
    assert partial_of(hub, cache).read_bytes() == hub.files[WEIGHTS][:1000]
    hub.requests.clear()
    assert files_of(resolve()) == hub.files
    assert hub.weight_downloads() == ["bytes=1000-"]


@pytest.mark.parametrize("size", [500, 2_000_000])
def test_a_damaged_partial_file_is_replaced(resolve, hub, cache, size):
    partial_of(hub, cache).parent.mkdir(parents=True)
    partial_of(hub, cache).write_bytes(bytes(size))
    assert files_of(resolve()) == hub.files


@pytest.mark.parametrize(("fault", "words"), [("corrupt", b"wrong SHA-256"), ("too long", b"more of")])
def test_wrong_bytes_never_enter_the_cache(resolve, hub, cache, fault, words):
    hub.faults = [fault]
    result = resolve()
    assert result.returncode == 1
    assert words in result.stderr
    assert not partial_of(hub, cache).with_suffix("").exists()
    assert files_of(resolve()) == hub.files


def test_processes_wait_for_the_lock_and_share_one_download(resolve, hub, cache):
    lock_path = cache / ".locks" / FOLDER / f"{hub.etag(WEIGHTS)}.lock"
    lock_path.parent.mkdir(parents=True)
    with ThreadPoolExecutor(3) as pool, lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runs = [pool.submit(resolve) for _ in range(3)]
        time.sleep(2)
        assert not hub.weight_downloads()
    assert [files_of(run.result()) for run in runs] == [hub.files] * 3
    assert hub.weight_downloads() == [None]


@pytest.mark.parametrize("form", ["seconds", "date"])
@pytest.mark.plain_only
def test_a_download_waits_as_long_as_the_hub_asks(resolve, hub, form):
    hub.faults = [lambda: (429, {"Retry-After": 2 if form == "seconds" else formatdate(time.time() + 3, usegmt=True)})]
    result = resolve()
    refused, again = (request.at_s for request in hub.requests if request[:2] == ("storage", "GET"))
    assert files_of(result) == hub.files and again - refused >= 2 and b"waiting" in result.stderr


def test_a_slow_download_shows_progress(resolve, hub):
    hub.faults = [503, 503]
    assert b"downloading model.safetensors: 0 of 1 MiB" in resolve().stderr


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(resolve, hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "mamba" in complaint(resolve())
    assert not hub.weight_downloads()


@pytest.mark.parametrize(("name", "words"), [(WEIGHTS, "no safetensors weights"), ("config.json", "no config.json")])
def test_a_missing_file_is_named(resolve, hub, name, words):
    del hub.files[name]
    assert words in complaint(resolve())


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}), "gated; accept its terms"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "no such model"),
        ((429, {}), "HTTP 429"),
        ((503, {"Retry-After": 3600}), "try again in 3600 s"),
        ((200, {}, b"<html>Sign in to the wifi</html>"), "no valid commit"),
        ((200, {"X-Repo-Commit": "1" * 40, "ETag": '"a/../../b"'}), "no valid commit, etag"),
        ((200, {"X-Repo-Commit": "../b", "ETag": '"a"'}), "no valid commit"),
        ((302, {"Location": "/again"}), "in a loop"),
        ("silence", "stopped answering"),
    ],
)
def test_a_refusal_is_explained_and_leaves_nothing(resolve, hub, cache, refusal, words):
    hub.refusal = refusal
    assert words in complaint(resolve(HF_HUB_ETAG_TIMEOUT="2"))
    assert not cache.exists()


def test_a_name_that_may_be_a_mistyped_path_is_always_said_to_be_no_directory(resolve, hub):
    lines = {"no such model": resolve("models/tyop"), "HF_HUB_OFFLINE": resolve("models/tyop", HF_HUB_OFFLINE="1")}
    hub.close()
    lines["check the name, the network"] = resolve("models/tyop")
    for words, result in lines.items():
        assert complaint(result).startswith("model models/tyop is not a directory here")
        assert words in complaint(result)


def test_a_path_is_never_sent_to_the_hub(resolve, hub, tmp_path):
    for path in ("./tiny", "../tiny", f"{tmp_path}/tiny", "models/owner/tiny", "tiny/", "my model"):
        assert "no such directory" in complaint(resolve(path))
    (tmp_path / "tiny.gguf").touch()
    assert "is a file" in complaint(resolve("tiny.gguf"))
    (tmp_path / MODEL).mkdir(parents=True)
    assert answer(resolve()) == MODEL
    assert not hub.requests


def test_bad_settings_are_named(resolve, tmp_path):
    assert "HF_ENDPOINT must start with" in complaint(resolve(HF_ENDPOINT="127.0.0.1"))
    assert "HF_TOKEN does not hold" in complaint(resolve(HF_TOKEN="two\nlines"))
    (tmp_path / "file").touch()
    assert "set HF_HOME" in complaint(resolve(HF_HOME="file"))


def test_https_needs_a_trusted_certificate_and_is_never_left(resolve, hub, tiny_models, monkeypatch):
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", "key.pem", "-out", "hub.pem"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("hub.pem", "key.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with closing(MockHub(tiny_models["qwen2"], tls)) as secure:
        monkeypatch.setenv("HF_ENDPOINT", secure.url)
        assert "set SSL_CERT_FILE" in complaint(resolve())
        assert files_of(resolve(CURL_CA_BUNDLE="hub.pem")) == secure.files
        secure.storage_url = hub.storage_url
        assert "away from HTTPS" in complaint(resolve(SSL_CERT_FILE="hub.pem", HF_HOME="other"))
