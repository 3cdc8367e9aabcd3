"""Lists the releases of a package.

uv says which ones it would install, so its settings and its rules for several indexes all apply.
The indexes are read only to learn of those that uv passes over, which a bisect must not hide.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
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

    @property
    def is_ordinary(self) -> bool:
        return self.yank_reason is None and self.is_compatible and not self.version.is_prerelease


def overridden(package: str, specifier: str) -> UsageError:
    return UsageError(
        f"uv would not install {package}{specifier} as asked. Remove the override of {package} "
        "from uv's settings, or run this outside the project that has it."
    )


class _UnreadableError(Exception):
    pass


def _links_at(source: Source, package: str) -> Iterator["Link"]:
    import httpx2
    from unearth import Link, collector
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import Fetcher, PyPIClient

    url = source.location if "://" in source.location else Path(source.location).absolute().as_uri()
    page = Link(url if source.is_flat else f"{url.rstrip('/')}/{package}/")
    if not page.is_file and os.environ.get("UV_OFFLINE", "").lower() in ("1", "true"):
        raise _UnreadableError("UV_OFFLINE is set")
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


def _read_index(source: Source, package: str, python: tuple[int, ...]) -> list[Release]:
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
    for each in filter(None, map(any_file.evaluate_link, _links_at(source, package))):
        files[Version(str(each.version))].append(each.link)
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


def _chosen_by_uv(uv: Uv, package: str, specifier: str) -> Version | None:
    """Return the release that uv would install for this specifier. It fetches and builds none."""
    try:
        pins = uv.run(["pip", "compile", *BARE_OUTPUT, "--no-deps"], [package + specifier])
    except UvError as error:
        if "No solution found" in str(error):
            return None
        raise UsageError(
            f"Cannot list the releases of {package}. Check the index's address and credentials. "
            f"uv says: {error}"
        ) from None
    chosen = versions_in(pins.splitlines()).get(package)
    if not chosen or not SpecifierSet(specifier).contains(chosen, prereleases=True):
        raise overridden(package, specifier)
    return Version(chosen)


def _offered_by_uv(uv: Uv, package: str, oldest: Version, newest: Version) -> set[Version]:
    """Ask uv again and again for the newest release under a limit, down to just past `oldest`."""
    found, specifier = set(), f"<={newest.public}"
    while version := _chosen_by_uv(uv, package, specifier):
        found.add(version)
        if version < oldest:
            break
        specifier = f"<{version.public}"
    # It passes over a release that is yanked or a pre-release, unless that is asked for by name.
    return found | {
        each for end in (oldest, newest) if (each := _chosen_by_uv(uv, package, f"=={end}"))
    }


def _find(releases: list[Release], package: str, version: Version) -> Release:
    matching = SpecifierSet(f"=={version}", prereleases=True)  # 2.1.0 also means 2.1.0+cpu
    if found := [each for each in releases if each.version in matching]:
        return found[0]
    older = [str(each.version) for each in releases if each.version < version]
    newer = [str(each.version) for each in releases if each.version > version]
    raise UsageError(
        f"{package} has no release {version}. The nearest: {', '.join(older[-2:] + newer[:2])}."
    )


@dataclass
class _Listing:
    """What reading the indexes adds to uv's own answer."""

    releases: dict[Version, Release] = field(default_factory=dict)
    hidden: set[Version] = field(default_factory=set)  # in an index that uv does not use
    problem: str = ""  # why an index could not be read, in brackets


def _read_indexes(
    uv: Uv, package: str, python: tuple[int, ...], wanted: SpecifierSet, offered: set[Version]
) -> _Listing:
    listing = _Listing()
    for source in uv.sources:
        try:
            own = _read_index(source, package, python)
        except _UnreadableError as error:
            # uv may have what we lack: a named index's credentials, a client certificate, a cache.
            listing.problem = f" ({error})"
            continue
        new = {it.version for it in own if it.is_ordinary and it.version in wanted}
        new -= listing.releases.keys()
        refused = {it for it in new - offered if not _chosen_by_uv(uv, package, f"=={it}")}
        # If uv refuses all that a later index adds, its settings keep it to the earlier ones.
        if listing.releases and refused and refused == new:
            listing.hidden |= refused
            continue
        for each in own:
            if each.is_ordinary or each.version not in listing.releases:
                listing.releases[each.version] = each
    listing.hidden -= listing.releases.keys()
    return listing


def _notes_on(listing: _Listing, offered: set[Version]) -> Iterator[str]:
    if listing.hidden:
        yield (
            "Another index has releases that uv's settings keep it from installing: "
            f"{', '.join(map(str, sorted(listing.hidden)))}. They were not tried. To include "
            'them, set index-strategy = "unsafe-best-match" in uv.toml.'
        )
    if offered - listing.releases.keys():
        yield (
            f"Only uv could read an index{listing.problem}, and it does not list releases that "
            "are yanked, are pre-releases or have no file for this Python. If the index has any "
            "such release at the boundary, the change may have come with that one."
        )


def list_releases(
    uv: Uv, package: str, python: tuple[int, ...], oldest: Version, newest: Version
) -> tuple[list[Release], list[str]]:
    """Return the releases from `oldest` to `newest`, both included, and notes on what is missed."""
    offered = _offered_by_uv(uv, package, oldest, newest)
    wanted = SpecifierSet(f">={oldest.public},<={newest.public}")
    listing = _read_indexes(uv, package, python, wanted, offered)
    if not (known := {each: Release(each) for each in offered} | listing.releases):
        if listing.problem:
            raise UsageError(
                f"Cannot list the releases of {package}{listing.problem}. Check the index's "
                "address and credentials."
            )
        places = ", ".join(with_safe_urls(source.location) for source in uv.sources)
        raise UsageError(
            f"There is no package {package} in {places or 'any index'}. "
            "Give --package the name that pip installs it by."
        )
    notes = list(_notes_on(listing, offered))
    if listing.hidden & {oldest, newest}:
        raise UsageError(f"uv would not install an end of the range. {notes[0]}")
    releases = [known[version] for version in sorted(known)]
    first, last = (_find(releases, package, each).version for each in (oldest, newest))
    return [each for each in releases if first <= each.version <= last], notes
