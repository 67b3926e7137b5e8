"""A real S3 server on loopback. Every client is given its endpoint and dummy keys."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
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


@contextmanager
def minio(folder=None):
    """Yields its endpoint."""
    program = shutil.which("minio", path=f"{Path(sys.prefix, 'servers', 'bin')}{os.pathsep}{os.environ['PATH']}")
    if not program:
        raise RuntimeError("these tests need MinIO: run `make test` with micromamba installed, or put `minio` on PATH")
    settings = {name: value for name, value in os.environ.items() if not is_cloud_variable(name)}
    settings.update(MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=SECRET)
    settings.update(MINIO_UPDATE="off", MINIO_CALLHOME_ENABLE="off", MINIO_BROWSER="off")
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(dir=folder, prefix="benchmark-" if folder else "minio-") as home:
        command = [program, "server", f"{home}/data", "--address", address, "--certs-dir", f"{home}/certs", "--quiet"]
        with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
            try:
                _await(server, f"http://{address}/minio/health/cluster")
                yield f"http://{address}"
            finally:
                server.kill()


def _await(server, url):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), _NO_PROXY.open(url, timeout=10):
            return
        time.sleep(0.05)
    raise RuntimeError("the server did not start")
