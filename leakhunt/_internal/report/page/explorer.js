// The flamegraph's controls: turns what they are set to into samples, and says what is shown.

const FRAME_LEGEND = { own: "Your code", python: "Other Python or Java", native: "Native" };
const DIFFERENCE_LEGEND = {
  more: "+ More here",
  less: "− Less here",
  same: "Gains and losses cancel",
};
const ALL = "all";
// Bytes, descriptors and threads cannot be added up, so no choice mixes them.
const KIND_CHOICES = {
  "all memory": ["native", "python", "mmap", "shm", "java"],
  "both heaps": ["native", "python"],
  "native heap": ["native"],
  "Python heap": ["python"],
  "Java heap": ["java"],
  mappings: ["mmap"],
  "shared memory": ["shm"],
  descriptors: ["fd"],
  threads: ["thread"],
};
const NOTABLE_MAPPED_SHARE = 0.1;

/** Fills a menu. Its values are numbers, since a stage or a thread may have any name, or none. */
function fillSelect(id, names, firstLabel) {
  const select = byId(id);
  const before = chosen(id);
  select.names = names;
  select.replaceChildren(
    ...names.map((name, index) => new Option(name || "(none)", index, false, name === before)),
  );
  if (firstLabel) select.prepend(new Option(firstLabel, ALL, false, !names.includes(before)));
}

function chosen(id) {
  return byId(id).names?.[byId(id).value] ?? null;
}

const distinct = (names) => [...new Set(names)].sort();

function librariesOf({ rows }) {
  const { frame, callerDistance } = report.stacks;
  const visited = new Uint8Array(frame.length);
  const libraries = new Set();
  for (const leaf of rows.stack) {
    for (let node = leaf; node >= 0 && !visited[node]; node -= callerDistance[node]) {
      visited[node] = 1;
      libraries.add(frames[frame[node]].library);
    }
  }
  return [...libraries].filter(Boolean);
}

class Explorer {
  #flame = new Flame();
  #process;
  #stretch = null;

  constructor() {
    byId("explorer").oninput = ({ target }) => {
      if (target.id === "against") this.#fillFilters();
      this.#update({ keepsZoom: target.id === "search" });
    };
  }

  get #base() {
    return this.#view === "stretch" ? undefined : report.processes[byId("against").value];
  }

  get #view() {
    return byId("views").querySelector(":checked").value;
  }

  set #view(name) {
    byId("views").querySelector(`[value="${name}"]`).checked = true;
  }

  show(process) {
    this.#process = process;
    this.#stretch = null;
    byId("stretch-view").hidden = true;
    byId("views").hidden = Boolean(process.watch);
    const options = report.processes.map(
      (each, index) => new Option(each.label, index, false, index === process.against),
    );
    byId("against").replaceChildren(
      new Option("nothing", ALL),
      ...options.filter((_, index) => report.processes[index] !== process),
    );
    byId("against").parentElement.hidden = report.processes.length < 2;
    this.#view = "growth";
    const lead = this.#base?.hasLeak && !process.hasLeak ? this.#base : process;
    if (this.#base?.firstView !== "growth") this.#view = process.firstView;
    this.#fillFilters();
    byId("kind").value = Math.max(0, byId("kind").names.indexOf(lead.unit));
    byId("explorer").hidden = !process.rows.stack.length && !this.#base;
    this.#update({ keepsZoom: false });
  }

  showStretch(stretch) {
    this.#stretch = stretch;
    byId("stretch-view").hidden = false;
    this.#view = "stretch";
    this.#update({ keepsZoom: false });
    byId("explorer").scrollIntoView({ block: "nearest" });
  }

  draw() {
    this.#flame.draw();
  }

  #fillFilters() {
    const sides = [this.#process, this.#base].filter(Boolean);
    const gather = (namesOf) => distinct(sides.flatMap(namesOf));
    const kinds = gather(({ rows }) => rows.kind);
    const isPresent = (name) => KIND_CHOICES[name].some((kind) => kinds.includes(kind));
    fillSelect("kind", Object.keys(KIND_CHOICES).filter(isPresent));
    const stages = gather(({ rows }) => rows.stage);
    const threads = gather(({ rows }) => rows.threads.flat().map(([name]) => name));
    fillSelect("stage", stages, ALL);
    fillSelect("thread", threads, ALL);
    fillSelect("library", gather(librariesOf), ALL);
  }

  #meaning() {
    const { hasLeak, isClock, timeline, rows } = this.#process;
    if (this.#view === "stretch") {
      const [from, to] = [this.#stretch.first, this.#stretch.last].map((at) =>
        formatNumber((isClock ? timeline.seconds : timeline.iteration)[at]),
      );
      return `Allocated between ${axisOf(this.#process).noun} ${from} and ${to}, and never freed`;
    }
    if (this.#process.watch) return "Allocated while memray tracked it, and not yet freed";
    if (this.#view === "peak") return "Live when RSS was highest";
    if (this.#view === "end")
      return `${rows.growth.some(Boolean) ? "" : "No live memory grew. "}Live when the run ended`;
    return hasLeak ? "What the leaks added over the run" : "What grew, and is not called a leak";
  }

  #update({ keepsZoom }) {
    const [process, base, view] = [this.#process, this.#base, this.#view];
    // Two runs differ in length, so leaks are compared by their rates.
    const byRate = view === "growth" && base && (process.hasLeak || base.hasLeak);
    // An iteration of one side means nothing to a side that was counted by the clock.
    const isHourly = byRate && (process.isClock || base.isClock);
    const kinds = KIND_CHOICES[chosen("kind") ?? "all memory"];
    const query = { measure: byRate ? "rate" : view, isHourly, stretch: this.#stretch, kinds };
    for (const id of ["stage", "thread", "library"]) query[id] = chosen(id);
    const format = (amount) => formatAmount(report.unitOfKind[kinds[0]], amount);
    const formatRate = (rate) => axisOf(process).rate(rate, format);
    const sum = (samples) => samples.reduce((total, sample) => total + sample.weight, 0);

    let samples = samplesOf(process, query);
    let caption = `${this.#meaning()}: ${samples.length ? format(sum(samples)) : "nothing"}.`;
    const mapped = sum(samples.filter((sample) => sample.kind === "mmap"));
    if (mapped > NOTABLE_MAPPED_SHARE * sum(samples))
      caption += ` Mappings are ${format(mapped)} of it, touched or not.`;
    if (base) {
      const baseSamples = samplesOf(base, query);
      const title = byRate
        ? `Growth an ${isHourly ? "hour" : "iteration"}`
        : byId("views").querySelector(":checked").parentElement.textContent;
      caption = `${title}: ${format(sum(samples))} here, against ${format(sum(baseSamples))} in ${base.label}.`;
      samples = differenceOf(samples, baseSamples);
      caption += samples.length
        ? " Widths are the size of each stack's change."
        : " No stack differs.";
    }
    const searched = byId("search").value.trim();
    const matches = searched ? matchingFrames(searched) : null;
    if (matches && samples.length) {
      for (const sample of samples) sample.isMatch = sample.stack.some((frame) => matches[frame]);
      const found = samples.filter((sample) => sample.isMatch);
      caption += found.length
        ? ` Matching stacks: ${format(sum(found))} (${formatShare(sum(found) / sum(samples))}).`
        : " No stack matches.";
      if (byId("only-matches").checked) samples = found;
    }

    byId("against").disabled = view === "stretch";
    byId("flame-caption").textContent = caption;
    const legend = samples.length ? Object.entries(base ? DIFFERENCE_LEGEND : FRAME_LEGEND) : [];
    byId("flame-legend").replaceChildren(
      ...legend.map(([kind, label]) => element("li", "", element("i", kind), label)),
    );
    const isInverted = byId("invert").checked;
    this.#flame.show(
      { samples, format, formatRate, matches, isInverted, isDifference: Boolean(base) },
      { keepsZoom },
    );
  }
}
