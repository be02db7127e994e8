"""Who is training a run, how its last start ended, and the errors of its processes."""

import json
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from filelock import FileLock, Timeout

from icvit import distributed, slurm
from icvit.errors import UserError
from icvit.files import check_format, write_text
from icvit.runs.run import FORMAT_VERSION, Run

LOCK_SECONDS = 8  # the loader workers of a killed job share its lock, and take up to 5 s to notice


class Status:
    def __init__(self, run: Run) -> None:
        self.run, self.file, self.error_folder = run, run.folder / "status.json", run.folder / "errors"
        self.lock = FileLock(run.folder / ".lock")  # the system frees it, however its holder ends

    def read(self) -> dict[str, Any]:
        """As last written: `state` is new, queued, running, stopped or finished."""
        try:
            status: dict[str, Any] = json.loads(self.file.read_bytes())
        except (FileNotFoundError, ValueError):  # nothing in it is needed to go on
            return {"state": "new", "starts": 0, "job": None, "host": None, "time": None}
        check_format(self.file, status.pop("format_version"), FORMAT_VERSION)
        return status

    def write(self, state: str, **changes: Any) -> None:
        status = {"format_version": FORMAT_VERSION, **self.read(), "state": state, "time": _now(), **changes}
        write_text(self.file, json.dumps(status, indent=1))

    def start(self) -> None:
        self.write("running", starts=self.read()["starts"] + 1, job=slurm.own_job(), host=socket.gethostname())

    def acquire(self) -> None:
        self.run.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise self._in_use() from None

    def close(self) -> None:
        self.lock.release()

    def require_idle(self) -> None:
        if self.state() in ("running", "queued"):
            raise self._in_use()

    def state(self) -> str:
        """Of an unfinished run, now. A job that ends badly cannot always say so: `failed` and `killed` are inferred."""
        status = self.read()
        if self._is_locked():
            return "running"
        if status["state"] != "finished" and status["job"] and slurm.state(status["job"]) in slurm.LIVE_STATES:
            return "queued"
        if any(error["time"] >= (status["time"] or "") for error in self.errors()):
            return "failed"
        return "killed" if status["state"] == "running" else "stopped"

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record(error)
            raise

    def record(self, error: Exception) -> None:
        expected = isinstance(error, UserError | OSError)
        entry = {
            "rank": distributed.launch_rank(),
            "host": socket.gethostname(),
            "time": _now(),
            "start": self.read()["starts"],
            "message": str(error) if expected else f"{type(error).__name__}: {error}",
            "traceback": None if expected else "".join(traceback.format_exception(error)),
        }
        if any(all(known[key] == entry[key] for key in ("rank", "start", "message")) for known in self.errors()):
            return  # a launched job reports it again on its way out, and the first time is the true one
        with suppress(OSError):  # the error may be a full disk
            write_text(self.error_folder / f"rank-{entry['rank']}.json", json.dumps(entry, indent=1))

    def errors(self) -> list[dict[str, Any]]:
        """Of the latest start that had any. The earliest comes first: the others mostly follow from it."""
        entries = [json.loads(path.read_bytes()) for path in self.error_folder.glob("rank-*.json")]
        latest = max((entry["start"] for entry in entries), default=0)
        return sorted((entry for entry in entries if entry["start"] == latest), key=lambda entry: entry["time"])

    def _is_locked(self) -> bool:
        if not self.file.exists():
            return False
        try:
            with FileLock(self.lock.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # someone else's run
            return bool(self.read()["state"] == "running")

    def _in_use(self) -> UserError:
        status = self.read()
        holder = f"Slurm job {status['job']}" if status["job"] else f"a process on {status['host'] or 'some host'}"
        return UserError(f"{self.run.folder} is in use by {holder}. Wait for it, stop it, or use another --out.")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
