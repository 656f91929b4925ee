"""Put finished drafts in their places, all or none, and clear up after a run that was killed."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack

from propagate.formats.target import Target
from propagate.paths import files_under, is_address, split_folder
from propagate.storage import lookup, swap
from propagate.storage.bucket import require_listing
from propagate.storage.disk import writing
from propagate.storage.draft import Draft, drafted, has_leftovers, has_store_aside, stale_sidecars
from propagate.storage.lease import Busy
from propagate.storage.protocols import service_for
from propagate.storage.service import Taken
from propagate.storage.waiting import holding_signals, pause

Finished = tuple[Draft, Target]

_WAIT_SECONDS = 30


def publish_together(outputs: Sequence[Finished]) -> None:
    """Publish a result and any sigma. However this ends, no new one lies beside an old one."""
    remote = [one for one in outputs if is_address(one[1].path)]
    local = [one for one in outputs if one not in remote]
    for draft, target in outputs:
        draft.require_publishable(target.overwrite)
    if len(outputs) == 1 and remote and _is_one_object(remote[0][0]):
        ((draft, target),) = remote
        service_for(target.path).write(target.path, draft.path, target.overwrite, lambda: None)
        return
    addresses = [target.path for _, target in remote]
    with ExitStack() as aside:
        for draft, target in local if remote else ():
            with writing(target.name):
                aside.enter_context(draft.old_one_withdrawn(also_after_a_kill=True))
        with swap.swapping(addresses, lambda: [_upload_of(*one) for one in remote], not local):
            aside.close()
    if local:
        _rename_together(local)


def _rename_together(outputs: Sequence[Finished]) -> None:
    """The old files of the later outputs are withdrawn before the first output is replaced."""
    (first, first_target), *later = outputs
    with holding_signals():
        with ExitStack() as stack:
            for draft, target in later:
                stack.enter_context(writing(target.name))
                stack.enter_context(draft.old_one_withdrawn())
            with writing(first_target.name):
                first.publish(first_target.overwrite)
        for draft, target in later:
            with writing(target.name):
                draft.publish(target.overwrite)


def _is_one_object(draft: Draft) -> bool:
    is_alone = os.path.isfile(draft.path) and not draft.own_sidecars()
    return is_alone and not stale_sidecars(draft.destination)


def _upload_of(draft: Draft, target: Target) -> swap.Upload:
    """A draft's objects and those that it replaces, which are looked at again under the lease."""
    target.require_replaceable()
    here, folder = os.path.dirname(draft.path), split_folder(target.path)[0]
    files = {os.path.relpath(one, here).replace(os.sep, "/"): one for one in files_under(here)}
    if os.path.isdir(draft.path):
        old = list(require_listing(target.path, deep=True))
    else:
        stale = stale_sidecars(target.path)
        others = lookup.present({*draft.own_sidecars().values(), target.path} - set(stale))
        if others and not target.overwrite:
            raise Taken.of(others[0])
        old = [*stale, *others]
    old_names = [one.removeprefix(folder).lstrip("/") for one in old]
    return swap.Upload(target.path, files, old_names, target.overwrite)


def recover(destinations: Sequence[str]) -> None:
    """Finish or undo the replacing of these outputs, if a run was killed amid it."""
    for path in filter(has_store_aside, destinations):
        with drafted(path):  # which puts it back
            pass
    swap.settle([path for path in destinations if is_address(path) and swap.has_leftovers(path)])


def clear_leftovers(destinations: Sequence[str]) -> None:
    """Remove what a killed run left. A worker that outlived its client is given time to finish."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            for path in filter(has_leftovers, destinations):
                with drafted(path):  # which clears the disk
                    pass
            recover(destinations)
            return
        except Busy:
            pause(0.1)
