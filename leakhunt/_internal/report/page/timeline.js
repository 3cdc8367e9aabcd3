// All of RSS over the run, with descriptors, threads, CPU and latencies on the same axis.

const LINE_COLOURS = 4;
const LINE_DASHES = [undefined, DASH, DOTS, [10, 3, 2, 3]];
const MOST_STAGE_LINES = 8;
// A peak between two checkpoints is on no line, so the legend gives one that is this much higher.
const NOTABLE_PEAK_FACTOR = 1.1;
const POINTS_BEYOND_THE_END = 40;

/** Neighbours differ in both hue and dash, and no pair comes twice among the first sixteen. */
const lineStyle = (index) => ({
  colour: `line-${index % LINE_COLOURS}`,
  dash: LINE_DASHES[(index + Math.floor(index / LINE_COLOURS)) % LINE_DASHES.length],
});

const hasTimeline = (process) => process.timeline?.iteration.length > 1;

/** A line for each stage, or where there are many, for the slowest and then for the rest. */
function stageLines({ stageSeries, isClock }) {
  const total = (values) => values.reduce((sum, each) => sum + each, 0);
  const stages = stageSeries.map(([name, values]) => ({ name, values }));
  if (stages.length > MOST_STAGE_LINES) {
    stages.sort((one, other) => total(other.values) - total(one.values));
    const rest = stages.splice(MOST_STAGE_LINES - 1);
    const values = rest[0].values.map((first, at) =>
      first === null ? null : total(rest.map((each) => each.values[at])),
    );
    stages.push({ name: `${rest.length} other stages`, values });
  }
  return stages.map(({ name, values }, index) => ({
    label: `${isClock ? "Share of" : "Mean"} time in ${name}`,
    values,
    ...lineStyle(index),
  }));
}

class Timeline {
  #process;
  #plots = [];
  #form;

  /** `onPeriod` is called when the reader has chosen a period, or cleared it. */
  constructor(onPeriod) {
    this.#form = new PeriodForm(() => {
      this.#markPeriod();
      onPeriod();
    });
    for (const id of ["axis", "change", "overlay"])
      byId(id).onchange = ({ target }) => {
        recordControl(target);
        this.draw();
      };
    byId("timeline").onkeydown = ({ key }) => {
      if (key === "Escape") this.#form.clear();
    };
  }

  get period() {
    return this.#form.period;
  }

  /** What the timeline is drawn against. */
  get #axis() {
    return this.#process.isClock ? "seconds" : byId("axis").value;
  }

  /** The processes to overlay. One that counts other iterations can share only an axis of time. */
  get #others() {
    const others = this.#process.overlaid.map((index) => report.processes[index]);
    if (this.#axis === "seconds") return others;
    return others.filter((each) => each.countedBy === this.#process.countedBy);
  }

  show(process) {
    this.#process = process;
    this.#form.show(process);
    byId("timeline").hidden = !hasTimeline(process);
    byId("timeline-subject")?.replaceChildren(process.label);
    byId("axis").parentElement.hidden = process.isClock;
    this.draw();
  }

  #markPeriod() {
    if (!hasTimeline(this.#process)) return;
    const { first = 0, last = 0 } = this.period ?? {};
    const xs = this.#process.timeline[this.#axis];
    for (const plot of this.#plots) {
      const [left, right] = [first, last].map((at) => plot.valToPos(xs[at], "x"));
      markSelection(plot, left, right);
    }
  }

  /** The leaks' rates as a line that ends on the top of the band that they are in. */
  #fittedGrowth(endsAt) {
    const { leaks, timeline } = this.#process;
    const leaked = (at) =>
      leaks.reduce((sum, [since, rate]) => sum + rate * Math.max(0, at - since), 0);
    const atEnd = leaked(timeline.iteration.at(-1));
    const rate = leaks.reduce((sum, [, each]) => sum + each, 0);
    const top = endsAt ?? atEnd - leaked(this.#process.warmupIterations);
    return {
      label: "Fitted growth",
      colour: "ink",
      dash: DASH,
      fixedText: axisOf(this.#process).rate("bytes", rate),
      values: timeline.iteration
        .map((at) => top - atEnd + leaked(at))
        .map((value) => (value < 0 ? null : value)),
    };
  }

  #memoryLines(xs, others, isChange) {
    const { timeline, leakedPart } = this.#process;
    const measured = (process, values) => {
      if (!isChange) return values;
      const first = process.timeline.iteration.findIndex((at) => at >= process.warmupIterations);
      return values.map((value, index) => (index < first ? null : value - values.at(first)));
    };
    let heights = timeline.rss.map(() => 0);
    let fitEndsAt = null;
    const bands = { ...timeline.parts, ...this.#process.runtimeBands };
    const shown = Object.entries(report.partNames).filter(([part]) => part in bands);
    const lines = shown.map(([part, label]) => {
      const values = measured(this.#process, bands[part]);
      if (isChange) return { label, colour: part, values, width: 2.25 };
      heights = heights.map((below, index) => below + values[index]);
      if (part === leakedPart) fitEndsAt = heights.at(-1);
      return { label, colour: part, values, heights, filled: true };
    });
    lines.push({
      label: "RSS",
      colour: "ink",
      width: 1,
      values: measured(this.#process, timeline.rss),
    });
    const { peakRss } = this.#process;
    if (!isChange && peakRss > NOTABLE_PEAK_FACTOR * Math.max(...timeline.rss)) {
      const fixedText = formatSize(peakRss);
      lines.push({ label: "Brief peak, not drawn", colour: "page", values: [], fixedText });
    }
    if (leakedPart) lines.push(this.#fittedGrowth(fitEndsAt));
    others.forEach((other, index) => {
      const [otherXs, rss] = [other.timeline[this.#axis], measured(other, other.timeline.rss)];
      const values = xs.map((x) => interpolate(otherXs, rss, x));
      lines.push({
        label: `RSS, ${other.label}`,
        ...lineStyle(index + 1),
        width: 2,
        outlined: true,
        values,
      });
    });
    return lines;
  }

  draw() {
    const process = this.#process;
    if (!hasTimeline(process)) return;
    const { timeline } = process;
    byId("axis").value = choices.get("axis") === "seconds" ? "seconds" : "iteration";
    const axis = this.#axis;
    const isChange = restoreCheckbox("change");
    byId("overlay").parentElement.hidden = !this.#others.length;
    // Other allocators' RSS moves by megabytes, which would flatten the change of a slow leak.
    const others = restoreCheckbox("overlay", !isChange) ? this.#others : [];
    const ownXs = timeline[axis];
    const beyond = Math.max(0, ...others.map((each) => each.timeline[axis].at(-1) - ownXs.at(-1)));
    const xs = [...ownXs];
    for (let step = 1; beyond && step <= POINTS_BEYOND_THE_END; step++) {
      xs.push(ownXs.at(-1) + (beyond * step) / POINTS_BEYOND_THE_END);
    }
    const padded = (values) => values && xs.map((_, index) => values[index] ?? null);

    const draw = (id, lines, chart) =>
      drawPlot(byId(id), {
        xs,
        lines: lines.map((line) => ({
          ...line,
          values: padded(line.values),
          heights: padded(line.heights),
        })),
        xScale: axis === "seconds" ? SCALES.seconds : SCALES.count,
        warmUpUntil: interpolate(timeline.iteration, ownXs, process.warmupIterations),
        syncKey: "timeline",
        onSelect: (from, to) => this.#form.choose(checkpointsAround(ownXs, from, to)),
        onNoSelection: () => this.#markPeriod(),
        height: 60,
        hidesXAxis: true,
        ...chart,
      });
    const resources = [
      { label: "Descriptors", values: timeline.descriptors, ...lineStyle(0) },
      { label: "Threads", values: timeline.threads, ...lineStyle(1) },
    ];
    const cpu = { label: "CPU, of one core", values: timeline.cpu_cores, ...lineStyle(0) };
    const nearsDescriptorLimit = process.descriptorLimit < 3 * Math.max(...timeline.descriptors);
    for (const host of byId("source-charts").children) {
      host.hidden = !process.sourceCharts.some(({ id }) => id === host.id);
    }
    const stages = stageLines(process);
    byId("latency-chart").hidden = !stages.length;
    // The first iterations can take a thousand times as long, and would flatten all the others.
    const settled = (values) =>
      values.filter((_, index) => timeline.iteration[index] > timeline.iteration.at(-1) / 20);

    this.#plots = [
      draw("memory-chart", this.#memoryLines(xs, others, isChange), {
        title: "The parts of RSS",
        yScale: SCALES.bytes,
        limit: isChange ? null : process.memoryLimit,
        labelsMarks: true,
        height: 250,
        hidesXAxis: false,
      }),
      ...process.sourceCharts.map(({ id, label, scale, values }) => {
        const size = scale === "share" ? { yMost: 1 } : { height: 90 };
        const lines = [{ label, values, ...lineStyle(0) }];
        return draw(id, lines, { title: label, yScale: SCALES[scale], ...size });
      }),
      draw("resource-chart", resources, {
        title: "Descriptors and threads",
        yScale: SCALES.count,
        limit: nearsDescriptorLimit ? process.descriptorLimit : null,
      }),
      draw("cpu-chart", [cpu], {
        title: "CPU",
        yScale: SCALES.share,
        yMost: Math.max(1, ...settled(timeline.cpu_cores)),
        ...(!stages.length && { height: 80, hidesXAxis: false }),
      }),
    ];
    if (stages.length) {
      const latency = draw("latency-chart", stages, {
        title: "Each stage's latency",
        yScale: process.isClock ? SCALES.share : SCALES.seconds,
        yMost: Math.max(0, ...stages.flatMap((line) => settled(line.values))),
        height: 90,
        hidesXAxis: false,
      });
      this.#plots.push(latency);
    }
    // uPlot lays itself out in a microtask, and has no positions until then.
    queueMicrotask(() => this.#markPeriod());
  }
}
