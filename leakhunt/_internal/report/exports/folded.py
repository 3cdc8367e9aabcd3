"""Folded stacks, as flamegraph.pl reads them. A difference has the base's count first."""

from leakhunt._internal.report.names import full_label
from leakhunt._internal.report.samples import Samples


def render_folded(drawn: Samples) -> str:
    lines = []
    for sample in drawn.samples:
        # The format has no escapes, and Rust's `[u8; 4]` would be read as two frames.
        stack = ";".join(full_label(frame).replace(";", ",") for frame in sample.stack)
        base = f" {sample.base_amount}" if drawn.is_difference else ""
        lines.append(f"{stack}{base} {sample.amount}\n")
    return "".join(sorted(lines))
