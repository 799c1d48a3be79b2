"""The local copy of the small files of a run that lives in a bucket.

A bucket has no append, and may be slow or down. So the run writes its records to this host's disk, and a thread uploads
those that have changed. Checkpoints do not pass through here.
"""

import hashlib
import json
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardwright.errors import UserError
from shardwright.files import default_cache, locked, write_json, write_whole
from shardwright.store.lease import Lease, Tenure, now
from shardwright.store.url_path import UrlPath

LEASE = ".lease"  # This folder of the run has the lease's entries.
_UPLOAD_SECONDS = 5.0
_PAUSE_PER_UPLOAD = 20  # Files are uploaded whole, so as they grow, the thread pauses for longer.
_POLL_SECONDS = 0.1


class Mirror:
    """The `Claim` to a folder in a bucket. Its state is in files, so all processes of a host see the same."""

    def __init__(self, remote: UrlPath) -> None:
        self._remote = remote
        self._home = default_cache() / "runs" / hashlib.sha256(str(remote).encode()).hexdigest()[:16]
        self._tenure_file = self._home / "tenure.json"
        self._uploaded_file = self._home / "uploaded.json"
        self.local = self._home / "records"

    @contextmanager
    def held(self, busy: str, seconds: int, records: Sequence[str], requests: Sequence[str]) -> Iterator[None]:
        """Take the run's lease, download its `records`, and upload local changes until the block ends."""
        with locked(self._home / "lock", busy), ExitStack() as stack:
            # Whoever held that lock before has died, so there is no need to wait for its lease.
            dead_token = self._tenure().token
            lease = Lease(self._remote / LEASE, seconds, lambda tenure: write_json(self._tenure_file, tenure))
            try:
                stack.enter_context(lease.held(busy, dead_token))
            except OSError as error:
                raise OSError(f"{error}. A run needs the rights to list, read, write and delete there") from None
            with suppress(OSError):  # This needs rights of its own.
                self._remote.abort_uploads(lambda name: name in records)
            self._download(records, requests)
            has_ended = threading.Event()
            uploader = threading.Thread(target=self._keep_in_step, args=(has_ended, requests), daemon=True)
            uploader.start()
            stack.callback(uploader.join)
            stack.callback(has_ended.set)
            yield

    def _download(self, records: Sequence[str], requests: Sequence[str]) -> None:
        shutil.rmtree(self.local, ignore_errors=True)
        self.local.mkdir()
        for name in records:
            with suppress(FileNotFoundError):
                write_whole(self.local / name, (self._remote / name).read_bytes())
        write_json(self._uploaded_file, self._stamps())
        self._fetch_requests(requests)

    def _fetch_requests(self, requests: Sequence[str]) -> None:
        for name in requests:
            if (self._remote / name).exists():
                self._request_file(name).touch()
            else:
                self._request_file(name).unlink(missing_ok=True)

    def has_request(self, name: str) -> bool:
        self._refuse_lost_lease()
        return self._request_file(name).exists()

    def _request_file(self, name: str) -> Path:
        """Return the local file that exists while the user's request does."""
        return self._home / f"request-{name}"

    def _keep_in_step(self, has_ended: threading.Event, requests: Sequence[str]) -> None:
        next_upload = 0.0
        while not has_ended.wait(_UPLOAD_SECONDS):
            with suppress(OSError, UserError):  # The next round tries again, and a save reports a lasting failure.
                self._fetch_requests(requests)
                began = now()
                if began >= next_upload:
                    self.upload(first="", patience=0)
                    next_upload = began + _PAUSE_PER_UPLOAD * (now() - began)

    def upload(self, first: str, patience: float) -> None:
        """Upload the files that have changed, beginning with the one that is named `first`."""
        with locked(self._home / "upload.lock"):  # Otherwise an older version could arrive after a newer one.
            uploaded = json.loads(self._uploaded_file.read_bytes())
            changed = {name: stamp for name, stamp in self._stamps().items() if uploaded.get(name) != stamp}
            for name in sorted(changed, key=lambda name: name != first):
                self.confirm(patience)
                (self._remote / name).write_bytes((self.local / name).read_bytes())
            write_json(self._uploaded_file, uploaded | changed)

    def _stamps(self) -> dict[str, str]:
        """Return a text for each local file that changes whenever the file does. Hidden files and links have none."""
        stamps = {}
        for path in self.local.rglob("[!.]*"):
            with suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink():
                    status = path.stat()
                    stamps[str(path.relative_to(self.local))] = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
        return stamps

    def _refuse_lost_lease(self) -> None:
        """Raise a `UserError` if another job is known to have taken over. This makes no request."""
        if self._tenure().is_lost:
            raise UserError(
                f"another job has taken over {self._remote}, since this one did not renew its lease in time. This "
                "job ends, and writes nothing more there."
            )

    def confirm(self, patience: float) -> None:
        """Return once no other job can have the lease. That may mean waiting for its next renewal."""
        deadline = now() + patience
        while now() > self._tenure().safe_until:
            self._refuse_lost_lease()
            if now() > deadline:
                raise OSError(f"cannot renew the lease of {self._remote}. Check the server and your credentials")
            time.sleep(_POLL_SECONDS)

    def _tenure(self) -> Tenure:
        try:
            return Tenure(*json.loads(self._tenure_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return Tenure("", 0)
