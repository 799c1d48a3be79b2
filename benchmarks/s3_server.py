"""A real S3 server, SeaweedFS, with made-up credentials. It listens on loopback, or within a network namespace."""

import json
import os
import secrets
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

KEY = "not-a-secret"
READ_ONLY_KEY = "may-only-read"


def free_ports() -> Iterator[int]:
    """Yield ports below the ephemeral range, from which any program could take one while the server is down.

    They begin at random, since SeaweedFS names its Unix sockets in /tmp after its ports, also in a network namespace.
    """
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in range(first_ephemeral - 1 - 8 * secrets.randbelow(256), 1023, -1):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


class Server:
    """A server that keeps its files in `folder`. `enter` is the prefix of a command that runs in its namespace."""

    def __init__(self, folder: Path, address: str = "127.0.0.1", enter: Sequence[str] = ()) -> None:
        free = list(islice(free_ports(), 8))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        rights = {KEY: ["Admin"], READ_ONLY_KEY: ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": key}], "actions": actions}
            for key, actions in rights.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self.folder = folder
        self.url = f"http://{address}:{free[0]}"
        self.command = [
            *enter,
            *["weed", "server", f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false"],
            *["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-volume.max=40"],
            *[f"-{name}={port}" for name, port in zip(names, free, strict=True)],
        ]
        self.variables = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | self.variables

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)

    def stop(self) -> None:
        assert self.process.poll() is None, (self.folder / "log").read_text()
        self.process.kill()  # It ignores SIGTERM.
        self.process.wait()

    @property
    def client(self) -> Any:
        import s3fs

        return s3fs.S3FileSystem(key=KEY, secret=KEY, endpoint_url=self.url, use_listings_cache=False)

    def accepts_writes(self, bucket: str) -> bool:
        """Return whether two writes in a row succeed.

        A new server takes its first write at once. It then stalls or fails others until it has run for about 15 s.
        """
        with suppress(Exception):
            self.client.makedirs(bucket, exist_ok=True)
            for _ in range(2):
                self.client.pipe_file(f"{bucket}/probe", bytes(10_000))
            return True
        return False
