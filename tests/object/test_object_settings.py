"""AWS's credentials and endpoint settings, and what a server says of wrong ones. Every address is on loopback."""

import contextlib
import http.server
import json
import shutil
import ssl
import threading
import time
import urllib.parse

import pytest
from object_site import SPEC, chain_of, noise, read_context
from support.binary import wait_until
from support.s3 import KEY_ID, SECRET


@contextlib.contextmanager
def mock(answer, pki=None):
    """`answer(request, body)` gives a status and a text."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = answer(self, self.rfile.read(int(self.headers.get("content-length", 0))).decode())
            self.send_response(status)
            self.send_header("content-length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        do_PUT = do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if pki:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pki / "server.pem", pki / "server.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"{'https' if pki else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


def keyless(site, **variables):
    host = site.prepare()
    host.binary.env = {k: v for k, v in host.binary.env.items() if k not in site.prefix.minio.keys} | variables
    return host


def check_works(host):
    client = host.start().client
    client.create_namespace("ns", SPEC)
    client.create_context("doc", chain_of(1, 2), noise(1, 2), pin="object")
    assert read_context(client, "doc") == noise(1, 2)


def refusal(host, *flags, status=1, **variables):
    arguments = ["serve", "--listen=127.0.0.1:0", "--dram=8MiB", "--disk=0", *(flags or host.flags)]
    return host.binary.error(*arguments, status=status, env=variables)


def test_a_profile_with_a_session_token_and_virtual_hosts(site, tmp_path):
    session, port = site.prefix.minio.session(), site.prefix.minio.port
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id = wrong\n\n# a comment\n[kv]\naws_access_key_id={session['AccessKeyId']}\r\n"
        f"aws_secret_access_key = {session['SecretAccessKey']}\naws_session_token = {session['SessionToken']}\n"
    )
    (tmp_path / ".aws/config").write_text(
        "[profile kv]\nendpoint_url = http://127.0.0.1:1\ns3 =\n  addressing_style = virtual\nservices = local\n"
        f"[profile kv2]\nregion = not a region\n[services local]\ns3 =\n  endpoint_url = http://localhost:{port}/\n"
    )
    host = keyless(site, AWS_PROFILE="kv", HOME=str(tmp_path), AWS_ENDPOINT_URL="")
    host.binary.env |= {"AWS_CONFIG_FILE": "", "AWS_SHARED_CREDENTIALS_FILE": ""}
    check_works(host)


@pytest.mark.sanitized_with(source=["web identity", "instance"])
@pytest.mark.parametrize("source", ["web identity", "container", "instance"])
def test_credentials_from_a_service_are_renewed(site, tmp_path, source):
    session, given = site.prefix.minio.session(), []
    (tmp_path / "token").write_text("a+token/\n")

    def answer(request, body):
        lasts_s = 3600 if given else 2
        fields = session | {"Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + lasts_s))}
        form, role = dict(urllib.parse.parse_qsl(body)), "/latest/meta-data/iam/security-credentials/"
        if request.command == "PUT" and "x-aws-ec2-metadata-token-ttl-seconds" in request.headers:
            return 200, "a+token/"
        places = [request.headers["x-aws-ec2-metadata-token"], request.headers["authorization"]]
        if "a+token/" not in [*places, form.get("WebIdentityToken")]:
            return 403, ""
        if request.path == role:
            return 200, "the-role"
        given.append(request.path)
        if form.get("Action") == "AssumeRoleWithWebIdentity" and form["RoleArn"] == "arn:aws:iam::1:role/kv":
            return 200, "<Credentials>" + "".join(f"<{k}>{v}</{k}>" for k, v in fields.items()) + "</Credentials>"
        return (200, json.dumps(fields | {"Token": session["SessionToken"]})) if not form else (400, "")

    with mock(answer) as url:
        variables = {
            "web identity": {"WEB_IDENTITY_TOKEN_FILE": "../token", "ROLE_ARN": "arn:aws:iam::1:role/kv"},
            "container": {
                "CONTAINER_CREDENTIALS_FULL_URI": f"{url}/keys",
                "CONTAINER_AUTHORIZATION_TOKEN_FILE": "../token",
            },
            "instance": {"EC2_METADATA_DISABLED": "false"},
        }[source] | {"ENDPOINT_URL_STS": url, "EC2_METADATA_SERVICE_ENDPOINT": url}
        check_works(keyless(site, **{f"AWS_{name}": value for name, value in variables.items()}))
        wait_until(lambda: len(given) == 2)
    paths = {"web identity": "/", "container": "/keys"}
    assert given[0] == paths.get(source, "/latest/meta-data/iam/security-credentials/the-role")


def test_wrong_settings_are_refused_at_the_start(site, tmp_path):
    host, url, budget = site.prepare(), f"--object-url={site.prefix.url}", "--object-budget=1GiB"
    (tmp_path / "config").write_text("[default]\nsso_session = work\n")
    assert "add --object-budget" in refusal(host, url, status=2)
    assert "add --object-url" in refusal(host, budget, status=2)
    assert "at least 64 MiB" in refusal(host, url, "--object-budget=1MiB")
    assert "s3://BUCKET" in refusal(host, "--object-url=kv-cache", budget)
    assert "prefix" in refusal(host, "--object-url=s3://kv-cache/a/../b", budget)
    assert "create the bucket" in refusal(host, "--object-url=s3://no-such-bucket", budget)
    assert "SignatureDoesNotMatch" in refusal(host, AWS_SECRET_ACCESS_KEY="wrong")
    assert "found no AWS credentials" in refusal(host, AWS_ACCESS_KEY_ID="")
    assert "sso_session" in refusal(host, AWS_ACCESS_KEY_ID="", AWS_CONFIG_FILE=str(tmp_path / "config"))
    assert "AWS_PROFILE" in refusal(host, AWS_PROFILE="missing")
    assert "AWS_ENDPOINT_URL" in refusal(host, AWS_ENDPOINT_URL_S3="127.0.0.1:1")
    assert "AWS_CA_BUNDLE" in refusal(host, AWS_CA_BUNDLE=str(tmp_path / "missing"))
    site.prefix.write("FORMAT", b"helixkv-bucket 2\n")
    assert "upgrade" in refusal(host)


def test_a_store_leaves_its_bucket_only_when_told_to(site):
    host = site.start(disk="64MiB")
    host.server.stop()
    assert "add --object-url" in host.binary.error("serve", "--disk=64MiB", f"--data-dir={host.binary.data_dir}")
    shutil.rmtree(host.binary.data_dir / "bucket")
    host.binary.serve(disk="64MiB")


def test_tls_the_region_and_a_server_without_conditional_writes(site, pki):
    host, seen = site.prepare(), []
    with mock(lambda request, _: seen.append(request.headers["authorization"]) or (200, ""), pki) as url:
        assert "AWS_CA_BUNDLE" in refusal(host, AWS_ENDPOINT_URL=url) and not seen
        trusting = {"AWS_ENDPOINT_URL": url, "AWS_CA_BUNDLE": str(pki / "ca.pem"), "AWS_REGION": "eu-north-1"}
        assert "conditional writes" in refusal(host, **trusting)
    assert KEY_ID in seen[0] and "/eu-north-1/s3/" in seen[0] and SECRET not in seen[0]


def test_a_damaged_or_missing_log_deletes_nothing(site):
    check_works(writer := site.prepare())
    writer.server.stop()
    log = {name: site.prefix.read(name) for name in site.prefix.sizes("log/")}
    last, packs = max(log), site.prefix.sizes("packs/")
    site.prefix.write(last, log[last][:100] + b"\xff" + log[last][101:])
    assert "is damaged" in site.start().server.log
    for name in log:
        site.prefix.remove(name)
    host = site.start()
    assert "no whole log" in host.server.log and site.prefix.sizes("packs/") == packs
    site.prefix.write("packs/00000000000000ab", b"of a write that was given up")
    for name, data in log.items():
        site.prefix.write(name, data)
    wait_until(lambda: host.stat("contexts") == 1 and site.prefix.sizes("packs/") == packs)
    assert read_context(host.client, "doc") == noise(1, 2)
