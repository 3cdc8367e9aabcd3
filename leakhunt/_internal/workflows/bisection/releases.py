"""The releases of a package, from the indexes that uv would install it from."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ...errors import UsageError
from ..loading.environments import BARE_OUTPUT, Source, Uv, UvError, versions_in, with_safe_urls

if TYPE_CHECKING:
    from unearth import Link

_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Release:
    version: Version
    yank_reason: str | None = None  # empty if it is yanked and none is given
    is_compatible: bool = True  # it has a file for this Python and this machine
    has_wheel: bool = True


class _UnreadableError(Exception):
    pass


def _links_at(source: Source, package: str) -> Iterator["Link"]:
    import httpx2
    from unearth import Link, collector
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import Fetcher, PyPIClient

    url = source.location if "://" in source.location else Path(source.location).absolute().as_uri()
    page = Link(url if source.is_flat else f"{url.rstrip('/')}/{package}/")
    try:
        with PyPIClient(timeout=_PATIENCE_SECONDS, follow_redirects=True) as client:
            fetcher = cast(Fetcher, client)
            if page.is_file:
                # uv does not say which of its indexes are plain folders of files.
                is_flat = source.is_flat or not page.file_path.is_dir()
                place = Link(url) if is_flat else page
                yield from collector.collect_links_from_location(fetcher, place, expand=is_flat)
                return
            if "@" not in urlsplit(url).netloc:
                client.auth = MultiDomainBasicAuth(prompting=False)  # .netrc, and the keyring
            fetched = collector.fetch_page(fetcher, page)
        is_json = "json" in fetched.content_type
        yield from (collector.parse_json_response if is_json else collector.parse_html_page)(
            fetched
        )
    except (collector.LinkCollectError, httpx2.HTTPError, OSError, ValueError) as error:
        if "(404)" not in str(error):
            raise _UnreadableError(with_safe_urls(f"{url}: {error}")) from None


def _read_indexes(uv: Uv, package: str, python: tuple[int, ...]) -> list[Release]:
    try:
        from unearth import TargetPython
        from unearth.evaluator import Evaluator
    except ImportError:
        raise UsageError(
            "This needs unearth, to list releases. Install leakhunt with its `bisect` extra."
        ) from None
    target = TargetPython(python, abis=["cp{}{}".format(*python)])
    any_file = Evaluator(package, ignore_compatibility=True, allow_yanked=True)
    usable_file = Evaluator(package, target, allow_yanked=True)
    files: dict[Version, list[Link]] = defaultdict(list)
    for source in uv.sources:
        found = list(filter(None, map(any_file.evaluate_link, _links_at(source, package))))
        for each in found:
            files[Version(str(each.version))].append(each.link)
        if found and not source.is_flat and not uv.uses_every_index:
            break
    releases = []
    for version, links in sorted(files.items()):
        usable = [link for link in links if usable_file.evaluate_link(link)]
        kept = [link for link in usable or links if not link.is_yanked]
        reason = (usable or links)[0].yank_reason
        releases.append(
            Release(
                version,
                # The JSON form of an index gives `true` for a yank with no reason.
                yank_reason=None if kept else reason if isinstance(reason, str) else "",
                is_compatible=bool(usable),
                has_wheel=any(link.is_wheel for link in usable),
            )
        )
    return releases


def _ask_uv(uv: Uv, package: str, oldest: Version, newest: Version) -> list[Release]:
    """List releases by asking uv again and again for the newest one under a limit."""
    found, limit = [Release(newest)], newest
    command = ["pip", "compile", *BARE_OUTPUT, "--no-deps", "--only-binary", package]
    while limit > oldest:
        try:
            pins = uv.run(command, [f"{package}<{limit.public}"]).splitlines()
        except UvError as error:
            if "No solution found" not in str(error) or len(found) == 1:
                raise
            break
        limit = Version(versions_in(pins)[package])
        found.append(Release(limit))
    if limit != oldest:  # uv passed over it, and may yet install it by name
        found = [*(each for each in found if each.version > oldest), Release(oldest)]
    return found[::-1]


def _find(releases: list[Release], package: str, version: Version) -> Release:
    matching = SpecifierSet(f"=={version}", prereleases=True)  # 2.1.0 also means 2.1.0+cpu
    if found := [each for each in releases if each.version in matching]:
        return found[0]
    older = [str(each.version) for each in releases if each.version < version]
    newer = [str(each.version) for each in releases if each.version > version]
    raise UsageError(
        f"{package} has no release {version}. The nearest: {', '.join(older[-2:] + newer[:2])}."
    )


def list_releases(
    uv: Uv, package: str, python: tuple[int, ...], oldest: Version, newest: Version
) -> tuple[list[Release], list[str]]:
    """Return the releases from `oldest` to `newest`, both included, and notes on what is missed."""
    try:
        if os.environ.get("UV_OFFLINE", "").lower() in ("1", "true"):
            raise _UnreadableError("UV_OFFLINE is set")
        releases = _read_indexes(uv, package, python)
    except _UnreadableError as error:
        # uv may have what we lack: a named index's credentials, a client certificate, a cache.
        try:
            releases = _ask_uv(uv, package, oldest, newest)
        except UvError as refusal:
            raise UsageError(
                f"Cannot list the releases of {package} ({error}). Check the index's address and "
                f"credentials. uv says: {refusal}"
            ) from None
        return releases, [
            f"The index could not be read directly ({error}), so uv was asked for the releases. "
            "It leaves out those that are yanked, are pre-releases or have no wheel."
        ]
    if not releases:
        places = ", ".join(with_safe_urls(source.location) for source in uv.sources)
        raise UsageError(
            f"There is no package {package} in {places or 'any index'}. "
            "Give --package the name that pip installs it by."
        )
    first, last = (_find(releases, package, each).version for each in (oldest, newest))
    return [each for each in releases if first <= each.version <= last], []
