// The flamegraph's controls: turns what they are set to into samples, and says what is shown.

const FRAME_LEGEND = { own: "Your code", python: "Other Python or Java", native: "Native" };
const DIFFERENCE_LEGEND = {
  more: "+ More here",
  less: "− Less here",
  same: "Gains and losses cancel",
};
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
const WIDEST_CHOICE_OF_UNIT = { bytes: "all memory", descriptors: "descriptors", threads: "threads" };
const NO_FILTERS = { stage: null, thread: null, library: null };
const NOTABLE_MAPPED_SHARE = 0.1;
// Descriptors and threads mostly leak by a small fraction an iteration, which is hard to read.
const ITERATIONS_FOR_COUNTS = 1000;

const distinct = (names) => [...new Set(names)].sort();

function framesIn({ rows }) {
  const { frame, callerDistance } = report.stacks;
  const visited = new Uint8Array(frame.length);
  const numbers = new Set();
  for (const leaf of rows.stack) {
    for (let node = leaf; node >= 0 && !visited[node]; node -= callerDistance[node]) {
      visited[node] = 1;
      numbers.add(frame[node]);
    }
  }
  return [...numbers].map((number) => frames[number]);
}

/** Says what the widths of a view stand for. */
function meaningOf(process, { view, period, unit }) {
  if (view === "period") return `Allocated during ${period.text}, and never freed`;
  if (process.watch) return "Allocated while memray tracked it, and not yet freed";
  if (view === "peak")
    return unit === "bytes" ? "Live when RSS was highest" : `Live when there were most ${unit}`;
  if (view === "end")
    return `${process.rows.growth.some(Boolean) ? "" : "No live memory grew. "}Live when the run ended`;
  return process.hasLeak ? "What the leaks added over the run" : "What grew, and is not called a leak";
}

/** Two runs differ in length, so their leaks are compared by what they add in the same length. */
function rateComparison(process, base, unit) {
  // An iteration of one side means nothing to a side that was counted by the clock.
  if (process.isClock || base.isClock)
    return { title: "Growth an hour", scaleOf: (side) => side.iterationsPerHour };
  if (unit === "bytes") return { title: "Growth an iteration", scaleOf: () => 1 };
  const title = `Growth in ${formatNumber(ITERATIONS_FOR_COUNTS)} iterations`;
  return { title, scaleOf: () => ITERATIONS_FOR_COUNTS };
}

/** Returns what is drawn of one process: its `samples`, their `caption`, and `offers` of more. */
function describeAlone(process, settings) {
  const { view, period, unit, format } = settings;
  const whole = (name) =>
    totalWeight(samplesOf(process, { measure: view, period, kinds: KIND_CHOICES[name] }));
  const samples = samplesOf(process, { ...settings, measure: view });
  const [shown, all] = [totalWeight(samples), whole(WIDEST_CHOICE_OF_UNIT[unit])];
  let caption = `${meaningOf(process, settings)}: `;
  const offers = [];
  if (!all) caption += `no ${unit === "bytes" ? "memory" : unit}.`;
  else if (format(shown) === format(all)) caption += `${format(all)}.`;
  else {
    caption += shown
      ? `${format(shown)} with these filters, of ${format(all)} in all.`
      : `${format(all)}, all of which these filters leave out.`;
    const changes = { ...NO_FILTERS, kind: WIDEST_CHOICE_OF_UNIT[unit], zoom: null };
    offers.push({ label: "Clear the filters", changes });
  }
  const mapped = totalWeight(samples.filter((sample) => sample.kind === "mmap"));
  if (mapped > NOTABLE_MAPPED_SHARE * shown)
    caption += ` Mappings are ${format(mapped)} of it, touched or not.`;
  for (const [otherUnit, kind] of Object.entries(WIDEST_CHOICE_OF_UNIT)) {
    const amount = otherUnit !== unit && (view === "growth" || !all) && whole(kind);
    if (!amount) continue;
    const label = `Show the ${formatAmount(otherUnit, amount)}${otherUnit === "bytes" ? " of memory" : ""}`;
    offers.push({ label, changes: { ...NO_FILTERS, kind, zoom: null } });
  }
  return { samples, caption, offers };
}

/** Returns the same for the difference between two processes. */
function describeDifference(process, base, settings) {
  const { view, views, unit, format } = settings;
  const byRate = view === "growth" && (process.hasLeak || base.hasLeak);
  const { title, scaleOf } = byRate
    ? rateComparison(process, base, unit)
    : { title: views.get(view), scaleOf: () => 1 };
  const [own, theirs] = [process, base].map((side) =>
    samplesOf(side, { ...settings, measure: byRate ? "rate" : view, scale: scaleOf(side) }),
  );
  const samples = differenceOf(own, theirs);
  const [here, there] = [own, theirs].map((side) => format(totalWeight(side)));
  const widths = samples.length ? "Widths are the size of each stack's change." : "No stack differs.";
  const caption = `${title}: ${here} here, against ${there} in ${base.label}. ${widths}`;
  return { samples, caption, offers: [] };
}

class Explorer {
  #flame = new Flame((path) => this.#change({ zoom: path.join(".") || null }));
  #process;
  #period;

  constructor() {
    byId("explorer").oninput = ({ target }) => {
      recordControl(target);
      // "Nothing" is a choice too, since a page that was drawn with --against opens on a difference.
      if (target.id === "against") choices.set({ against: chosenIn(target) ?? "" });
      this.#change(target.id === "search" ? {} : { zoom: null });
    };
  }

  show(process, period) {
    this.#process = process;
    this.#period = period;
    this.#update();
  }

  draw() {
    this.#flame.draw();
  }

  #change(changes) {
    choices.set(changes);
    this.#update();
  }

  /** Returns the process to compare with, if any. */
  #restoreBase() {
    const others = report.processes.filter((each) => each !== this.#process);
    const usual = choices.get("against") === null ? report.processes[this.#process.against] : null;
    const labels = others.map((each) => each.label);
    const label = fillMenu("against", labels, { firstLabel: "nothing", usual: usual?.label });
    byId("against").parentElement.hidden = !others.length;
    return others.find((each) => each.label === label);
  }

  /** Returns the `view`, and the titles of all `views` that there are, beginning with that one. */
  #restoreView(base) {
    const process = this.#process;
    byId("views").hidden = Boolean(process.watch);
    byId("period-view").hidden = !this.#period;
    const tabs = [...byId("views").querySelectorAll("label:not([hidden]) input")];
    const tabOf = (view) => tabs.find((each) => each.value === view);
    const usual = tabOf(base?.firstView === "growth" ? "growth" : process.firstView);
    const tab = (!process.watch && tabOf(choices.get("view"))) || usual;
    tab.checked = true;
    const titles = [tab, ...tabs].map((each) => [each.value, each.parentElement.textContent]);
    return { view: tab.value, views: new Map(titles) };
  }

  #restoreFilters(base) {
    const sides = [this.#process, base].filter(Boolean);
    const gather = (namesOf) => distinct(sides.flatMap(namesOf));
    const filter = (id, names) => fillMenu(id, names, { firstLabel: "all" });
    const presentKinds = gather(({ rows }) => rows.kind);
    const kindNames = Object.keys(KIND_CHOICES).filter((name) =>
      KIND_CHOICES[name].some((kind) => presentKinds.includes(kind)),
    );
    const lead = base?.hasLeak && !this.#process.hasLeak ? base : this.#process;
    const kindName = fillMenu("kind", kindNames, { usual: WIDEST_CHOICE_OF_UNIT[lead.unit] });
    const presentFrames = sides.flatMap(framesIn);
    const frameNames = Object.keys(FRAME_CHOICES).filter((name) =>
      presentFrames.some(FRAME_CHOICES[name].keeps),
    );
    const stages = gather(({ rows }) => rows.stage);
    const threads = gather(({ rows }) => rows.threads.flat().map(([name]) => name));
    const libraries = distinct(presentFrames.map((frame) => frame.library).filter(Boolean));
    return {
      kinds: KIND_CHOICES[kindName ?? "all memory"],
      stage: filter("stage", stages),
      thread: filter("thread", threads),
      library: filter("library", libraries),
      keptFrames: filter("frames", frameNames),
    };
  }

  /** Sets every control from the reader's choices, and returns what they come to. */
  #restore() {
    const other = this.#restoreBase();
    const { view, views } = this.#restoreView(other);
    byId("against").disabled = view === "period";
    const base = view === "period" ? undefined : other;
    const filters = this.#restoreFilters(base);
    const unit = report.unitOfKind[filters.kinds[0]];
    const searched = choices.get("search") ?? "";
    if (byId("search").value !== searched) byId("search").value = searched;
    return {
      ...filters,
      base,
      view,
      views,
      unit,
      period: this.#period,
      format: (amount) => formatAmount(unit, amount),
      matches: searched.trim() ? matchingFrames(searched.trim()) : null,
      showsOnlyMatches: restoreCheckbox("only-matches"),
      isInverted: restoreCheckbox("invert"),
    };
  }

  #update() {
    const [process, settings] = [this.#process, this.#restore()];
    const { base, format, matches, isInverted } = settings;
    byId("explorer").hidden = !process.rows.stack.length && !base;
    let { samples, caption, offers } = base
      ? describeDifference(process, base, settings)
      : describeAlone(process, settings);
    const found = matches ? samples.filter((sample) => hasMatch(sample, matches)) : [];
    for (const sample of found) sample.isMatch = true;
    if (matches) {
      const share = formatShare(totalWeight(found) / totalWeight(samples));
      caption += found.length
        ? ` Matching stacks: ${format(totalWeight(found))} (${share}).`
        : " No stack matches here.";
      if (settings.showsOnlyMatches) samples = found;
    }
    const drawing = this.#flame.show({
      samples,
      format,
      formatRate: (rate) => axisOf(process).rate(settings.unit, rate),
      matches,
      isInverted,
      isDifference: Boolean(base),
      zoomPath: choices.get("zoom")?.split(".").map(Number) ?? [],
    });
    const isFound = found.length > 0;
    if (isFound) offers.push(...offersToReveal(found, matches, drawing, settings));
    if (matches) offers.push(...offersElsewhere(process, matches, { ...settings, isFound }));

    byId("flame-caption").textContent = caption;
    byId("flame-offers").replaceChildren(...offers.map((offer) => this.#button(offer)));
    const legend = samples.length ? Object.entries(base ? DIFFERENCE_LEGEND : FRAME_LEGEND) : [];
    byId("flame-legend").replaceChildren(
      ...legend.map(([kind, label]) => element("li", "", element("i", kind), label)),
    );
  }

  #button({ label, changes }) {
    const onclick = () => {
      this.#change(changes);
      // The button is gone now, and the keyboard would lose its place with it.
      byId("flame").focus({ preventScroll: true });
    };
    return Object.assign(element("button", "", label), { type: "button", onclick });
  }
}
