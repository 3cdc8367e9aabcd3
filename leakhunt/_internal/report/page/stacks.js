// Weighs and filters stacks, and folds them into the part of a tree that is wide enough to see.

const { frames } = report.stacks;
const MOST_BOXES = 1500;
const stacksByNode = new Map();

function frameChoice(keeps, label) {
  return { keeps, standIn: frames.push({ label, kind: "root", match: label }) - 1 };
}

const FRAME_CHOICES = {
  "your code": frameChoice(({ kind }) => kind === "own", "(none of your code)"),
  Python: frameChoice(({ language }) => language === "Python", "(no Python frames)"),
  Java: frameChoice(({ language }) => language === "Java", "(no Java frames)"),
  native: frameChoice(({ kind }) => kind === "native", "(no native frames)"),
};

/** Returns the frame numbers of the stack that ends at `leaf`, outermost first. */
function stackAt(leaf) {
  if (!stacksByNode.has(leaf)) {
    const { frame, callerDistance } = report.stacks;
    const stack = [];
    for (let node = leaf; node >= 0; node -= callerDistance[node]) stack.push(frame[node]);
    stacksByNode.set(leaf, stack.reverse());
  }
  return stacksByNode.get(leaf);
}

function survivingFrom(windows, { first, last }) {
  let amount = 0;
  for (let at = 0; at < windows.length; at += 2) {
    if (windows[at] > first && windows[at] <= last) amount += windows[at + 1];
  }
  return amount;
}

/** A stack that several threads share is split by how many of its survivors each one made. */
function threadShare(threads, wanted) {
  const total = threads.reduce((sum, [, count]) => sum + count, 0);
  return (threads.find(([name]) => name === wanted)?.[1] ?? 0) / (total || 1);
}

/** Keeps only some frames of a stack. One with none left gets a stand-in, so the total holds. */
function cutStack(stack, { keeps, standIn }) {
  const kept = stack.filter((frame) => keeps(frames[frame]));
  return kept.length ? kept : [standIn];
}

/** A sample is a stack with its `weight`, which is its width, and its `rate` or its `change`. */
function samplesOf({ rows }, query) {
  const { measure, scale = 1, period, kinds, keptFrames } = query;
  const { stage = null, thread = null, library = null } = query;
  const samples = [];
  rows.stack.forEach((leaf, row) => {
    if (!kinds.includes(rows.kind[row]) || (stage !== null && rows.stage[row] !== stage)) return;
    const share = thread === null ? 1 : threadShare(rows.threads[row], thread);
    const amount =
      measure === "period" ? survivingFrom(rows.windows[row], period) : rows[measure][row];
    if (!(amount * share > 0)) return;
    const whole = stackAt(leaf);
    if (library !== null && !whole.some((frame) => frames[frame].library === library)) return;
    const stack = keptFrames ? cutStack(whole, FRAME_CHOICES[keptFrames]) : whole;
    const rate = measure === "growth" ? rows.rate[row] * share : 0;
    samples.push({ stack, kind: rows.kind[row], weight: amount * share * scale, rate, change: 0 });
  });
  return samples;
}

const totalWeight = (samples) => samples.reduce((total, sample) => total + sample.weight, 0);

/** Weighs each stack by the size of its change, so that what only one side has is still drawn. */
function differenceOf(samples, baseSamples) {
  const firstOfMatch = new Map();
  const canonical = (frame) => {
    const { match } = frames[frame];
    if (!firstOfMatch.has(match)) firstOfMatch.set(match, frame);
    return firstOfMatch.get(match);
  };
  const changes = new Map();
  const addChange = (sample, sign) => {
    const stack = sample.stack.map(canonical);
    const key = stack.join();
    if (!changes.has(key)) changes.set(key, { stack, rate: 0, change: 0 });
    changes.get(key).change += sign * sample.weight;
  };
  for (const sample of samples) addChange(sample, 1);
  for (const sample of baseSamples) addChange(sample, -1);
  const changed = [...changes.values()].filter(({ change }) => Math.abs(change) > 1e-9);
  return changed.map((sample) => ({ ...sample, weight: Math.abs(sample.change) }));
}

function makeBox(frame, parent) {
  return { frame, parent, samples: [], children: [], value: 0, rate: 0, change: 0, matched: 0 };
}

function addSample(box, sample) {
  box.samples.push(sample);
  box.value += sample.weight;
  box.rate += sample.rate;
  box.change += sample.change;
  if (sample.isMatch) box.matched += sample.weight;
}

function calleesOf(box, depth, isInverted) {
  const callees = new Map();
  for (const sample of box.samples) {
    if (depth >= sample.stack.length) continue;
    const frame = sample.stack[isInverted ? sample.stack.length - 1 - depth : depth];
    if (!callees.has(frame)) callees.set(frame, makeBox(frame, box));
    addSample(callees.get(frame), sample);
  }
  return [...callees.values()].sort((one, other) => other.value - one.value);
}

/**
 * Builds the tree under the frames of `zoomPath`, as far as they lead anywhere. Only boxes wider
 * than `leastShare` of the zoomed one are made, so the cost of drawing does not grow with the run.
 */
function foldSamples(samples, zoomPath, isInverted, leastShare) {
  const root = makeBox(null, null);
  for (const sample of samples) addSample(root, sample);
  let zoomed = root;
  let depth = 0;
  for (const frame of zoomPath) {
    const callee = calleesOf(zoomed, depth, isInverted).find((box) => box.frame === frame);
    if (!callee) break;
    zoomed.children = [callee];
    zoomed.isCaller = true;
    zoomed = callee;
    depth++;
  }
  const boxes = [];
  for (let level = [zoomed]; level.length; depth++) {
    for (const box of level) {
      box.children = calleesOf(box, depth, isInverted).filter(
        (each) => each.value >= leastShare * zoomed.value,
      );
    }
    level = level.flatMap((box) => box.children);
    boxes.push(...level);
  }
  // The sort is stable and callers come first, so no box outlives its caller.
  const dropped = new Set(boxes.sort((one, other) => other.value - one.value).slice(MOST_BOXES));
  for (const box of [zoomed, ...boxes])
    box.children = box.children.filter((each) => !dropped.has(each));
  return { root, zoomed };
}
