// The period of the run that the reader chose, by dragging over the timeline or by typing its ends.

class PeriodForm {
  #process;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    byId("period").onsubmit = (event) => {
      event.preventDefault();
      const { from, to } = event.target.elements;
      const ends = [from.valueAsNumber, to.valueAsNumber];
      this.#chooseTyped(Math.min(...ends), Math.max(...ends));
    };
    byId("clear-period").onclick = () => this.clear();
  }

  /** Iterations or seconds. It is also the period's name in the URL, so the two never mix. */
  get #unit() {
    return axisOf(this.#process).noun;
  }

  /** The checkpoints, in the unit that the reader types. */
  get #positions() {
    const { isClock, timeline } = this.#process;
    return isClock ? timeline.seconds.map((each) => Number(each.toFixed(2))) : timeline.iteration;
  }

  /** The `first` and `last` checkpoints of the period with its `text`, or null if there is none. */
  get period() {
    const [from, to] = choices.get(this.#unit)?.split("-").map(Number) ?? [];
    if (!hasTimeline(this.#process) || !(from <= to && from < this.#positions.at(-1))) return null;
    const { first, last } = checkpointsAround(this.#positions, from, to);
    const ends = [first, last].map((at) => this.#positions[at]);
    return { first, last, ends, text: `${this.#unit} ${ends.map(formatNumber).join(" to ")}` };
  }

  show(process) {
    this.#process = process;
    const { period } = this;
    byId("period-unit").textContent = this.#unit;
    byId("period-notice").textContent = "";
    byId("clear-period").hidden = !period;
    byId("period")
      .querySelectorAll("input")
      .forEach((field, end) => {
        field.step = process.isClock ? "any" : 1;
        field.value = period?.ends[end] ?? "";
      });
  }

  choose({ first, last }) {
    this.#record(`${this.#positions[first]}-${this.#positions[last]}`, "period");
    byId("period").scrollIntoView();
  }

  clear() {
    const view = choices.get("view");
    if (this.period) this.#record(null, view === "period" ? null : view);
  }

  #record(ends, view) {
    choices.set({ [this.#unit]: ends, view, zoom: null });
    this.show(this.#process);
    this.#onChange();
  }

  #chooseTyped(from, to) {
    const end = this.#positions.at(-1);
    const length = `The run lasted ${formatNumber(end)} ${this.#unit}`;
    const say = (text) => (byId("period-notice").textContent = text);
    if (from >= end) return say(`${length}. Choose a period that begins before its end.`);
    this.choose(checkpointsAround(this.#positions, from, to));
    const { ends, text } = this.period;
    if (to > end) say(`${length}, so this shows ${text}.`);
    else if (ends[0] !== from || ends[1] !== to)
      say(`Memory was read only now and then, so this shows ${text}, the nearest readings.`);
  }
}

/** Survivors are kept by the window between two checkpoints, so the ends move out to those. */
function checkpointsAround(positions, from, to) {
  const before = positions.findLastIndex((each) => each <= from);
  const first = Math.min(positions.length - 2, Math.max(0, before));
  const after = positions.findIndex((each) => each >= to);
  return { first, last: Math.max(first + 1, after < 0 ? positions.length - 1 : after) };
}
