"""The remote objects that an input consists of, each with its version."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from propagate.paths import relative_path, split_folder, split_query
from propagate.storage.protocols import service_for
from propagate.storage.service import Changed, ObjectState, StorageError
from propagate.storage.settings import Settings
from propagate.storage.snapshot import Snapshot
from propagate.storage.waiting import concurrently

_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|s[a-z]{1,4}|expires|signature|key-pair-id|policy|.*token|.*key|.*access.?id",
    re.IGNORECASE,
)
"""The keys of a query that say who asks, and not what for. Azure's are sig, se, sp and so on."""


@dataclass(frozen=True)
class RemoteFiles:
    states: Mapping[str, ObjectState] = field(repr=False)
    folders: tuple[str, ...] = field(repr=False)
    """Those whose whole listing is among the states."""
    settings: Settings = field(compare=False)

    @classmethod
    def seen_in(cls, snapshot: Snapshot, folders: Iterable[str] = ()) -> tuple[RemoteFiles, ...]:
        """All that a snapshot has found, as one of these; or as none, if it has found nothing."""
        states = {key: one for key, one in sorted(snapshot.states.items()) if one is not None}
        return (cls(states, tuple(folders), snapshot.settings),) if states else ()

    @classmethod
    def merged(cls, parts: Sequence[RemoteFiles]) -> tuple[RemoteFiles, ...]:
        """One of these for each set of settings among the parts."""
        alike: dict[str, list[RemoteFiles]] = {}
        for part in parts:
            alike.setdefault(part.settings.fingerprint, []).append(part)
        return tuple(
            cls(
                {address: state for one in group for address, state in one.states.items()},
                tuple(folder for one in group for folder in one.folders),
                group[0].settings,
            )
            for group in alike.values()
        )

    @property
    def is_sure(self) -> bool:
        return all(state.is_sure for state in self.states.values())

    def layout(self) -> list[tuple[str, str, int, str]]:
        """What identifies the content. It survives a new signature, and a move."""
        folder = split_folder(next(iter(self.states)))[0]
        return [
            (
                relative_path(address, folder),
                _query_without_signature(address),
                state.size,
                state.version,
            )
            for address, state in self.states.items()
        ]

    def require_unchanged(self) -> None:
        now: dict[str, ObjectState | None] = {}
        for listed in concurrently(self._listing, self.folders):
            now |= listed
        prefixes = tuple(f"{folder}/" for folder in self.folders)
        rest = [address for address in self.states if not address.startswith(prefixes)]
        now |= zip(rest, concurrently(self._state, rest), strict=True)
        for address in (*self.states, *now):
            if now.get(address) != self.states.get(address):
                raise Changed.of(address)

    def _listing(self, folder: str) -> dict[str, ObjectState | None]:
        return service_for(folder, self.settings).listing(folder, "", True, None) or {}

    def _state(self, address: str) -> ObjectState | None:
        try:
            return service_for(address, self.settings).state(address)
        except StorageError as error:
            if not error.is_not_found:
                raise
            return None


def _query_without_signature(address: str) -> str:
    items = split_query(address)[1].lstrip("?").split("&")
    return "&".join(one for one in items if not _SIGNATURE.fullmatch(one.partition("=")[0]))
