"""The programs that `make .venv/servers` installs, and an S3 server on loopback."""

import os
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.harness import wait_for

BIN = Path(sys.prefix, "servers/bin")
SECRET = "secret-of-the-tests"


class S3Server:
    def __init__(self, home):
        home.mkdir(parents=True, exist_ok=True)
        self._home, self._process = home, None
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in names]
        self._ports = {name: each.getsockname()[1] for name, each in zip(names, sockets, strict=True)}
        for each in sockets:
            each.close()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        keys = {"aws_access_key_id": "tester", "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        once = Config(retries={"total_max_attempts": 1})
        self.client = boto3.client("s3", endpoint_url=self.env["AWS_ENDPOINT_URL"], config=once, **keys)

    def start(self):
        flags = [f"-{name}={port}" for name, port in self._ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        flags += ["-master.volumeSizeLimitMB=1024", "-volume.max=100", "-master.raftHashicorp", f"-dir={self._home}"]
        with (self._home / "log").open("ab") as log:
            command = [BIN / "weed", "server", "-s3", *flags]
            self._process = subprocess.Popen(command, env=self.env, cwd=self._home, stdout=log, stderr=log)
        wait_for(self._is_ready, 120, (self._home / "log").read_text, pause=0.2)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def new_url(self):
        return f"s3://bucket/{uuid.uuid4().hex}/run"

    def keys(self, url):
        """Relative to that URL."""
        prefix = f"{key_of(url)}/"
        listed = self.client.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])
        return sorted(each["Key"].removeprefix(prefix) for each in listed if not each["Key"].endswith("/"))

    def steps(self, url):
        return [int(key.split("-")[1]) for key in self.keys(url) if key.endswith("/manifest.json")]

    def unfinished(self, url):
        listed = self.client.list_multipart_uploads(Bucket="bucket", Prefix=f"{key_of(url)}/").get("Uploads", [])
        return [each["Key"].removeprefix(f"{key_of(url)}/") for each in listed]

    def read(self, url):
        return self.client.get_object(Bucket="bucket", Key=key_of(url))["Body"].read()

    def write(self, url, data):
        self.client.put_object(Bucket="bucket", Key=key_of(url), Body=data)

    def _is_ready(self):
        assert self._process.poll() is None, (self._home / "log").read_text()
        try:
            if not self.client.list_buckets().get("Buckets"):
                self.client.create_bucket(Bucket="bucket")
            self.write("s3://bucket/ready", b"yes")
        except (BotoCoreError, ClientError):
            return False
        return True


def key_of(url):
    return url.removeprefix("s3://bucket/")


@contextmanager
def s3_server(home):
    server = S3Server(home)
    try:
        server.start()
        yield server
    finally:
        server.stop()
