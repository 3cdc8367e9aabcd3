"""speedscope's file format, with a profile for each process and view."""

import msgspec

import leakhunt
from leakhunt._internal.model.recording import Frame
from leakhunt._internal.report.names import full_label
from leakhunt._internal.report.samples import Samples
from leakhunt._internal.report.text import plain

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def _described(frame: Frame) -> dict[str, str | int]:
    """The schema allows no nulls."""
    described: dict[str, str | int] = {"name": full_label(frame)}
    if file := frame.file or frame.library:
        described["file"] = plain(file)
    if frame.line is not None:
        described["line"] = frame.line
    return described


def render_speedscope(views: list[Samples], scenario: str) -> str:
    """It opens on the first of `views`."""
    numbers: dict[Frame, int] = {}
    profiles = [
        {
            "type": "sampled",
            "name": plain(view.title),
            "unit": "bytes" if view.unit == "bytes" else "none",
            "startValue": 0,
            "endValue": sum(sample.amount for sample in view.samples),
            "samples": [
                [numbers.setdefault(frame, len(numbers)) for frame in sample.stack]
                for sample in view.samples
            ],
            "weights": [sample.amount for sample in view.samples],
        }
        for view in views
    ]
    document = {
        "$schema": _SCHEMA,
        "name": plain(scenario),
        "exporter": f"leakhunt@{leakhunt.__version__}",
        "activeProfileIndex": 0,
        "shared": {"frames": [_described(frame) for frame in numbers]},
        "profiles": profiles,
    }
    return msgspec.json.encode(document).decode() + "\n"
