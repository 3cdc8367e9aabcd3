"""Copies the requests that leak out of the user's own files, since a run folder holds none."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ..errors import UsageError
from ..model.domains import DOMAINS
from ..model.names import as_on_disk
from ..model.trigger import GuiltyLines
from ..options.bodies import Allowance, digest_of, read_request_bodies
from ..options.request_files import copy_requests
from .outcome import Outcome


def _lines_by_file(outcome: Outcome) -> list[GuiltyLines]:
    by_file: dict[tuple[str, str], GuiltyLines] = {}
    for recording, run in zip(outcome.run.recordings, outcome.result.runs, strict=True):
        shown = [each.trigger for each in run.findings]
        for each in (
            it for found in recording.triggers if found.trigger in shown for it in found.lines
        ):
            known = by_file.setdefault((each.absolute_path, each.holds), replace(each, lines=[]))
            known.lines += each.lines
    return list(by_file.values())


def _why_none(outcome: Outcome) -> str:
    findings = [each for run in outcome.result.runs for each in run.findings]
    if not findings:
        return "This run found no leak, so there are no requests to write."
    if trigger := next(filter(None, (each.trigger for each in findings)), None):
        return f"No line of a file is known to leak, so there is none to write. {trigger.text}"
    if not any(DOMAINS[each.kind].has_counters and each.sites for each in findings):
        return (
            f"leakhunt cannot search for the requests behind a leak of "
            f"{DOMAINS[findings[0].kind].name}. To find them, run it with one route at a time."
        )
    return (
        "This run does not know which requests leak. Run it again with --requests or --input, and "
        "without --trigger-search off."
    )


def _find_file(guilty: GuiltyLines) -> Path:
    """Look where it was, and by its given name here, as in another checkout of the project."""
    paths = [Path(as_on_disk(each)) for each in (guilty.absolute_path, guilty.file)]
    present = list(filter(os.path.isfile, paths))
    for path in present:
        if digest_of(Allowance().read(path)) == guilty.digest:
            return path
    if present:
        raise UsageError(
            f"{present[0]} has changed since the run, so its lines may no longer be those that "
            "leaked. Put the file back as it was, or run it again."
        )
    raise UsageError(
        f"The requests are taken from {guilty.file}, which is not here. Run this command in the "
        "folder from which that path leads to the file."
    )


def _copy_bodies(path: Path, lines: set[int], is_for_model: bool) -> Iterator[str]:
    for body in read_request_bodies([path]):
        assert body.source is not None
        is_whole_file = body.source.file.unit == "file"
        if body.source.line not in lines:
            continue
        if is_for_model and is_whole_file:
            raise UsageError(f"The whole of {path} is a request that leaks. Give it to --input.")
        if is_for_model:
            yield body.content.decode()
        elif is_whole_file:
            yield json.dumps({"path": "", "body_file": os.path.abspath(path)})
        else:
            headers = {"Content-Type": body.content_type}
            yield json.dumps({"path": "", "headers": headers, "body": body.content.decode()})


def render_guilty_requests(outcome: Outcome, output: Path | None) -> str:
    """Return JSON Lines for --requests or, where a DJL model was soaked, for --input."""
    if not (files := _lines_by_file(outcome)):
        raise UsageError(_why_none(outcome))
    lines: list[str] = []
    for guilty in files:
        path, numbers = _find_file(guilty), set(guilty.lines)
        if output and output.exists() and output.samefile(path):
            raise UsageError(f"{output} holds all of your requests. Give --output another name.")
        if guilty.holds == "requests":
            lines += map(json.dumps, copy_requests(path, numbers))
        else:
            lines += _copy_bodies(path, numbers, outcome.result.is_of_scenario)
    return "".join(f"{each}\n" for each in lines)
