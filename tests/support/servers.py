"""A real S3 server and the Azure emulator, on loopback. Every client is given an endpoint and dummy keys."""

import base64
import hmac
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from email.utils import formatdate
from pathlib import Path

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
ACCOUNT, ACCOUNT_KEY = "dummy", base64.b64encode(SECRET.encode()).decode()
_INSTALLED = Path(sys.prefix, "servers")  # by `make test`
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def variables(endpoint):
    """The standard variables, such that no client looks for credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def azure_variables(endpoint):
    return {
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def google_variables(endpoint):
    account = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": "", "private_key": ""}
    return {
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps({**account, "private_key_id": ""}),
        "GOOGLE_SKIP_SIGNATURE": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def is_cloud_variable(name):
    return name.startswith(("AWS_", "AZURE_", "GOOGLE_", "MINIO_"))


def boto(endpoint):
    """A second client, to see what is really there."""
    import boto3
    import botocore.config

    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=botocore.config.Config(signature_version="s3v4", proxies={}),
    )


def make_container(endpoint, name):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"]
    signature = base64.b64encode(hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    _NO_PROXY.open(urllib.request.Request(f"{endpoint}/{name}?restype=container", None, headers, method="PUT")).close()


@contextmanager
def minio(folder=None):
    """Yields its endpoint."""
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings.update(MINIO_UPDATE="off", MINIO_CALLHOME_ENABLE="off", MINIO_BROWSER="off")
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(dir=folder, prefix="benchmark-" if folder else "minio-") as home:
        command = ["minio", "server", f"{home}/data", "--address", address, "--certs-dir", f"{home}/certs", "--quiet"]
        with _running(command, settings, f"http://{address}/minio/health/cluster"):
            yield f"http://{address}"


@contextmanager
def azurite():
    """Yields its account's endpoint."""
    port = str(free_port())
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with _running(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}, f"http://127.0.0.1:{port}/"):
        yield f"http://127.0.0.1:{port}/{ACCOUNT}"


@contextmanager
def _running(command, settings, probe):
    folders = [_INSTALLED / "minio/bin", _INSTALLED / "node/bin", _INSTALLED / "azurite/node_modules/.bin"]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    if not shutil.which(command[0], path=path):
        raise RuntimeError(f"{command[0]} is not installed: run `make servers`, or put it on PATH")
    inherited = {name: value for name, value in os.environ.items() if not is_cloud_variable(name)}
    with subprocess.Popen(command, env={**inherited, **settings, "PATH": path}, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            while not _answers(probe):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.05)
            yield
        finally:
            server.kill()


def _answers(url):
    try:
        with _NO_PROXY.open(url, timeout=10):
            return True
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError) and error.code < 500
