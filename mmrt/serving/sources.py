"""The places where a Live's versions lie, which are its path or the numbered folders in it, and what it found there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmrt import formats
from mmrt.formats.folders import model_in_version, versions_in
from mmrt.serving.snapshot import FileSnapshot
from mmrt.serving.versions import Loaded
from mmrt.storage.package import Package


class Source:
    """A model's path, or the version folder with the number `folder`."""

    def __init__(self, path: str, folder: int | None, options: dict[str, Any]) -> None:
        self.path, self.folder, self._options = path, folder, options
        self._look()
        self.judged: bool | None = None  # if the snapshot's files were judged, whether the live model was off its file
        self.declined: tuple[str, object] | None = None  # the content that failed or was rolled back, and its writes
        self.failure: dict[str, Any] | None = None  # why what it holds is not served

    def is_up_to_date(self) -> bool:
        """The files beside a model, such as its tokenizer, count until it has been accepted."""
        is_accepted = self.judged is not None and self.failure is None
        return self.snapshot.holds() and (is_accepted or not self.snapshot.folder_has_changed())

    def refresh(self) -> None:
        if not self.is_up_to_date():
            if self.snapshot.holds():
                self.declined = None
            self.judged = None  # first, in case of a Ctrl-C
            self._look()

    def open(self) -> Package:
        return formats.open(self.path if self.folder is None else model_in_version(self.path), **self._options)

    def hides_older(self, live: Loaded | None) -> bool:
        """Say whether older folders are to be left alone, as they are while the live one is being written again."""
        if self.failure is None:
            return True
        if live is None or live.version.folder != self.folder:
            return False
        return self.snapshot.has_model and live.guard.state != "changed"

    def _look(self) -> None:
        self.snapshot = FileSnapshot(self.path, self._options, is_version=self.folder is not None)


class Sources:
    """Only the thread that swaps changes this. Any other may read it."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._path, self._options = path, options
        self._known: dict[str, Source] = {}

    def newest_first(self) -> Iterator[Source]:
        """Give each with a snapshot that is up to date. None is looked at before it is asked for."""
        listed = self._listed()
        self._known = {path: self._known[path] for path in listed if path in self._known}
        for path, folder in listed.items():
            if (source := self._known.get(path)) is None:
                source = Source(path, folder, self._options)
                known = self._known | {path: source}
                self._known = {path: known[path] for path in listed if path in known}
            else:
                source.refresh()
            yield source

    def forget_older(self, source: Source) -> None:
        """They must be judged again if they are ever the newest."""
        paths = list(self._known)
        self._known = {path: self._known[path] for path in paths[: paths.index(source.path) + 1]}

    def have_changed(self, live: Loaded) -> bool:
        """Say whether a reload has anything to do. This opens no file."""
        known, listed = self._known, self._listed()
        if not known.keys() <= listed.keys():
            return True
        for path in listed:
            source = known.get(path)
            if source is None or not source.is_up_to_date() or source.judged != live.is_off_its_file():
                return True
            if source.hides_older(live):
                break
        return False

    def failure(self) -> dict[str, Any] | None:
        """Return that of the newest which has one."""
        return next((source.failure for source in self._known.values() if source.failure), None)

    def _listed(self) -> dict[str, int | None]:
        versions = {} if formats.is_url(self._path) else versions_in(self._path)
        return {**versions} or {self._path: None}
