// Searches the stacks, and leads the reader to the matches that are not in sight.
//
// An offer is a button beside the flamegraph: a `label`, and the `changes` of choices that it makes.

/** Says of each frame whether it has the text. It is no pattern: C++ names have operators. */
function matchingFrames(text) {
  const wanted = text.toLowerCase();
  return frames.map(({ label, short = "", library = "", source = "" }) =>
    [label, short, library, source].join("\n").toLowerCase().includes(wanted),
  );
}

const hasMatch = (sample, matches) => sample.stack.some((frame) => matches[frame]);

/** Offers to bring matches into sight, if they lie outside the zoom or are too narrow to draw. */
function offersToReveal(found, matches, drawing, { isInverted, format }) {
  if (!drawing.hasMatch) {
    const widest = found.reduce((one, other) => (other.weight > one.weight ? other : one));
    const stack = isInverted ? widest.stack.toReversed() : widest.stack;
    const zoom = stack.slice(0, 1 + stack.findIndex((frame) => matches[frame])).join(".");
    const reason = drawing.matchedInZoom ? "too narrow to draw" : "outside the zoom";
    return [{ label: `The matches are ${reason}: go to the largest`, changes: { zoom } }];
  }
  const outside = totalWeight(found) - drawing.matchedInZoom;
  if (outside < 1e-9 * drawing.matchedInZoom) return [];
  return [{ label: `Zoom out to ${format(outside)} more that matches`, changes: { zoom: null } }];
}

/** Offers the matches that the filters hide, and else those in other kinds and other `views`. */
function offersElsewhere(process, matches, { view, views, period, kinds, format, isFound }) {
  const matching = (measure, wanted) => {
    const samples = samplesOf(process, { measure, period, kinds: wanted });
    return totalWeight(samples.filter((sample) => hasMatch(sample, matches)));
  };
  const unfiltered = { ...NO_FILTERS, frames: null, against: "", zoom: null };
  const hidden = isFound ? 0 : matching(view, kinds);
  if (hidden)
    return [{ label: `Clear the filters to show the matches: ${format(hidden)}`, changes: unfiltered }];
  return Object.entries(KIND_CHOICES).flatMap(([name, members]) => {
    if (members.length > 1 || (isFound && kinds.includes(members[0]))) return [];
    for (const [otherView, title] of views) {
      const amount = matching(otherView, members);
      if (!amount) continue;
      const text = formatAmount(report.unitOfKind[members[0]], amount);
      const changes = { ...unfiltered, view: otherView, kind: name };
      return [{ label: `Show the matches in ${name}, under “${title}”: ${text}`, changes }];
    }
    return [];
  });
}
