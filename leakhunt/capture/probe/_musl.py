"""Keeps the probe out of programs that are built on musl, which would die of loading it."""

import re
from pathlib import Path

# musl's loader splits LD_PRELOAD at this, and passes over the halves, which name no library.
# To glibc's loader, and to a shell, it is a letter like any other.
_SEPARATOR_TO_MUSL = "\f"


def hide_from_musl(preload: str, own_count: int, spool: Path) -> str:
    """LD_PRELOAD, with its first `own_count` libraries under names that only glibc can follow."""
    if not any(Path("/lib").glob("ld-musl-*")) or re.search(r"[\s:$]", str(spool)):
        return preload
    entries = preload.split(" ", own_count)
    for at, library in enumerate(map(Path, entries[:own_count])):
        link = spool / f"glibc{_SEPARATOR_TO_MUSL}only-{at}"
        link.symlink_to(library.absolute().parent)  # it may need libraries that lie beside it
        entries[at] = str(link / library.name)
    return " ".join(entries)
