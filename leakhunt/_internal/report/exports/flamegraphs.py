"""Exports weighted stacks as folded text, as a speedscope file, or as an SVG picture."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec

import leakhunt

from ...model.recording import Frame
from ...model.units import format_in
from ..profile import Samples
from ..text import frame_kind, full_label, plain, short_label, shortened

_SPEEDSCOPE_SCHEMA = "https://www.speedscope.app/file-format-schema.json"

# In pixels.
_WIDTH = 1200
_MARGIN = 12
_TOP = 62
_ROW_HEIGHT = 20
_LETTER_WIDTH = 7.3  # at a size of 12
_TITLE_SIZE = 16
_NARROWEST_BOX = 1

# The page's colours, and its rule for a box whose gains and losses cancel.
_FRAME_KINDS = {
    "own": ("#62b6ee", "Your Python"),
    "python": ("#c2e2f7", "Other Python"),
    "native": ("#f5bd55", "Native"),
}
_CHANGES = {
    "more": ("#f59a6b", "+ More here"),
    "less": ("#8fd9c4", "- Less here"),
    "same": ("#d3d8df", "Gains and losses cancel"),
}
_LEAST_NET_CHANGE_SHARE = 0.2


def render_folded(drawn: Samples) -> str:
    """Write stacks as flamegraph.pl reads them. A difference has the base's count first."""
    lines = []
    for sample in drawn.samples:
        # The format has no escapes, and Rust's `[u8; 4]` would be read as two frames.
        stack = ";".join(full_label(frame).replace(";", ",") for frame in sample.stack)
        base = f" {sample.base_amount}" if drawn.is_difference else ""
        lines.append(f"{stack}{base} {sample.amount}\n")
    return "".join(sorted(lines))


def _speedscope_frame(frame: Frame) -> dict[str, str | int]:
    """Describe a frame, leaving out what is unknown, since the schema allows no nulls."""
    described: dict[str, str | int] = {"name": full_label(frame)}
    if file := frame.file or frame.library:
        described["file"] = plain(file)
    if frame.line is not None:
        described["line"] = frame.line
    return described


def render_speedscope(views: list[Samples], scenario: str) -> str:
    """Write a profile for each view. speedscope opens on the first."""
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
        "$schema": _SPEEDSCOPE_SCHEMA,
        "name": plain(scenario),
        "exporter": f"leakhunt@{leakhunt.__version__}",
        "activeProfileIndex": 0,
        "shared": {"frames": [_speedscope_frame(frame) for frame in numbers]},
        "profiles": profiles,
    }
    return msgspec.json.encode(document).decode() + "\n"


@dataclass(slots=True)
class _Box:
    frame: Frame | None
    weight: int = 0
    change: int = 0
    callees: dict[Frame, "_Box"] = field(default_factory=dict)


def _fold(drawn: Samples) -> _Box:
    root = _Box(None)
    for sample in drawn.samples:
        change = sample.amount - sample.base_amount
        path = [root]
        for frame in sample.stack:
            callees = path[-1].callees
            path.append(callees.get(frame) or callees.setdefault(frame, _Box(frame)))
        for box in path:
            box.weight += abs(change)
            box.change += change
    return root


def _lay_out(root: _Box) -> Iterator[tuple[_Box, float, float, int]]:
    """Yield each visible box with its left edge, width and depth."""
    # A stack may be too deep for recursion.
    scale = (_WIDTH - 2 * _MARGIN) / root.weight
    pending = [(root, float(_MARGIN), 0)]
    while pending:
        box, left, depth = pending.pop()
        yield box, left, box.weight * scale, depth
        for callee in sorted(box.callees.values(), key=lambda each: -each.weight):
            if callee.weight * scale >= _NARROWEST_BOX:
                pending.append((callee, left, depth + 1))
                left += callee.weight * scale


def _colour(box: _Box, is_difference: bool) -> str:
    if is_difference and abs(box.change) >= _LEAST_NET_CHANGE_SHARE * box.weight:
        return _CHANGES["more" if box.change > 0 else "less"][0]
    if is_difference or box.frame is None:
        return _CHANGES["same"][0]
    return _FRAME_KINDS[frame_kind(box.frame)][0]


def _add(parent: Element, tag: str, text: str | None = None, **attributes: float | str) -> Element:
    shown = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
        for name, value in attributes.items()
    }
    child = SubElement(parent, tag, shown)
    child.text = text
    return child


def render_svg(drawn: Samples, scenario: str) -> str:
    """Draw a flamegraph with no script, so that trackers and wikis will show it."""
    root = _fold(drawn)
    boxes = list(_lay_out(root)) if root.weight else []
    height = _TOP + _MARGIN + _ROW_HEIGHT * (1 + max((each[3] for each in boxes), default=0))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}")
    svg.attrib |= {"width": str(_WIDTH), "height": str(height), "fill": "#14171c"}
    svg.attrib |= {"font-family": "monospace", "font-size": "12"}
    title = plain(f"{scenario}: {drawn.title}")
    _add(svg, "title", title)
    _add(svg, "rect", width=_WIDTH, height=height, fill="#ffffff")
    size = min(_TITLE_SIZE, (_WIDTH - 2 * _MARGIN) / len(title) * 12 / _LETTER_WIDTH)
    _add(svg, "text", title, x=_MARGIN, y=26, font_size=size, font_weight="bold")
    legend = _CHANGES if drawn.is_difference else _FRAME_KINDS
    for index, (colour, meaning) in enumerate(legend.values()):
        _add(svg, "rect", x=_MARGIN + 140 * index, y=39, width=11, height=11, fill=colour)
        _add(svg, "text", meaning, x=_MARGIN + 140 * index + 16, y=49)
    if not boxes:
        nothing = "No stack differs." if drawn.is_difference else "There are no such stacks."
        _add(svg, "text", nothing, x=_MARGIN, y=_TOP + 14)
    for box, left, width, depth in boxes:
        sign = "+" if drawn.is_difference and box.change > 0 else ""
        amount = f"{sign}{format_in(drawn.unit, box.change)}"
        name = full_label(box.frame) if box.frame else "All stacks"
        label = f"{short_label(box.frame) if box.frame else name} · {amount}"
        top, fill = _TOP + depth * _ROW_HEIGHT, _colour(box, drawn.is_difference)
        group = _add(svg, "g")
        _add(group, "title", f"{name} · {amount} ({box.weight / root.weight:.1%})")
        _add(
            group, "rect", x=left, y=top, width=width, height=_ROW_HEIGHT, fill=fill, stroke="#fff"
        )
        if (letters := int((width - 8) / _LETTER_WIDTH)) >= 3:
            _add(group, "text", shortened(label, letters), x=left + 4, y=top + 14)
    return tostring(svg, encoding="unicode") + "\n"
