"""A local folder whose files are uploaded whole, for a client that appends to them."""

import tempfile
from pathlib import Path

from paceline.tracking.remote import open_folder
from paceline.tracking.trackers.pacing import BETWEEN_UPLOADS, Pace


class Mirror:
    """Asked to append, gcsfs overwrites the file and adlfs fails."""

    def __init__(self, url: str) -> None:
        self._url, self._scratch = url, tempfile.TemporaryDirectory(prefix="paceline-")
        self._sent: dict[Path, tuple[int, int]] = {}
        self.folder, self.pace = Path(self._scratch.name), Pace(BETWEEN_UPLOADS)

    def upload(self) -> None:
        with self.pace.working():
            for file in filter(Path.is_file, self.folder.rglob("*")):
                stamp = (status := file.stat()).st_size, status.st_mtime_ns
                if self._sent.get(file) != stamp:
                    system, path = open_folder("/".join((self._url, *file.relative_to(self.folder).parts[:-1])))
                    system.pipe_file(f"{path}/{file.name}", file.read_bytes())
                    self._sent[file] = stamp
