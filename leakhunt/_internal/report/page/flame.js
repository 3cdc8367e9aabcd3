// Draws a tree of boxes with d3-flame-graph, and moves through it by pointer or keyboard.

const ROW_HEIGHT = 22;
const NARROWEST_BOX_PIXELS = 2;
// A box whose gains and losses cancel to less than this share of them is drawn as unchanged.
const LEAST_NET_CHANGE_SHARE = 0.2;

function pathTo(box) {
  const path = [];
  for (let each = box; each.parent; each = each.parent) path.unshift(each.frame);
  return path;
}

class Flame {
  #host = byId("flame");
  #view;
  #onZoom;
  #root;
  #current;
  #groups = new Map();

  /** `onZoom` is given the frames that lead to the box that the reader zoomed in on. */
  constructor(onZoom) {
    this.#onZoom = onZoom;
    // The library's own zoom could only widen the boxes that it was given, so it never sees a click.
    const onClick = (event) => {
      event.stopPropagation();
      if (this.#boxAt(event)) this.#zoom(this.#boxAt(event));
    };
    this.#host.addEventListener("click", onClick, { capture: true });
    this.#host.onmouseover = (event) => this.#boxAt(event) && this.#point(this.#boxAt(event));
    this.#host.onkeydown = (event) => this.#onKey(event);
    byId("reset-zoom").onclick = () => this.#zoom(this.#root);
  }

  /** `view` has the samples, how to `format` an amount, and which frames `matches` a search. */
  show(view) {
    this.#view = view;
    return this.draw();
  }

  #boxAt(event) {
    const group = event.target.closest("g");
    return group && charts.select(group).datum().data.box;
  }

  #zoom(box) {
    this.#onZoom(pathTo(box));
  }

  #onKey(event) {
    const box = this.#current;
    const siblings = box.parent?.children ?? [box];
    const moves = {
      ArrowUp: box.parent,
      ArrowDown: box.children[0],
      ArrowLeft: siblings[siblings.indexOf(box) - 1],
      ArrowRight: siblings[siblings.indexOf(box) + 1],
    };
    if (event.key === "Enter") this.#zoom(box);
    else if (event.key === "Escape") this.#zoom(this.#root);
    else if (event.key in moves) this.#point(moves[event.key] ?? box);
    else return;
    event.preventDefault();
    this.#groups.get(this.#current)?.scrollIntoView({ block: "nearest" });
  }

  #amount(box) {
    const { format, isDifference } = this.#view;
    return isDifference ? signed(box.change, format) : format(box.value);
  }

  #point(box) {
    this.#groups.get(this.#current)?.classList.remove("current");
    this.#groups.get(box)?.classList.add("current");
    this.#current = box;
    const { label = "All stacks", short = label, source } = frames[box.frame] ?? {};
    const rate = box.rate ? `, ${this.#view.formatRate(box.rate)}` : "";
    const amount = `${this.#amount(box)} (${formatShare(box.value / this.#root.value)})${rate}`;
    // A C++ signature can fill the box, so it comes after the amount and the line.
    const lines = [`${short}: ${amount}`, source && `    ${source}`, short !== label && label];
    byId("flame-details").textContent = lines.filter(Boolean).join("\n");
  }

  #classes(box) {
    const { isDifference, matches } = this.#view;
    const classes = [frames[box.frame]?.kind ?? "root"];
    if (isDifference) {
      const isNet = Math.abs(box.change) >= LEAST_NET_CHANGE_SHARE * box.value;
      classes[0] = !isNet ? "same" : box.change > 0 ? "more" : "less";
    }
    if (box.isCaller) classes.push("caller");
    if (matches?.[box.frame]) classes.push("match");
    else if (matches && !box.matched) classes.push("unmatched");
    return classes;
  }

  #drawable(box, zoomed) {
    const { label = "All stacks", short = label, source } = frames[box.frame] ?? {};
    const name = `${short} · ${this.#amount(box)}${source ? ` · ${source}` : ""}`;
    const children = box.children.map((child) => this.#drawable(child, zoomed));
    return { box, name, value: box.isCaller ? zoomed.value : box.value, children };
  }

  /** Returns whether a box that was drawn matches the search, and the matches' width in the zoom. */
  draw() {
    const { samples, isInverted, zoomPath } = this.#view;
    const host = this.#host;
    // The height is held while the graph is empty, or the page would shorten and scroll.
    host.style.height = `${host.offsetHeight}px`;
    host.replaceChildren();
    host.hidden = !samples.length;
    byId("flame-details").hidden = !samples.length;
    byId("reset-zoom").disabled = true;
    if (!samples.length) return null;

    const width = host.clientWidth;
    const leastShare = NARROWEST_BOX_PIXELS / width;
    const { root, zoomed } = foldSamples(samples, zoomPath, isInverted, leastShare);
    const chart = charts.flamegraph().width(width).cellHeight(ROW_HEIGHT).inverted(true);
    chart.transitionDuration(0).label((node) => node.data.name);
    charts.select(host).datum(this.#drawable(root, zoomed)).call(chart);

    let rows = 0;
    this.#groups.clear();
    for (const group of host.querySelectorAll("g")) {
      const { data, depth } = charts.select(group).datum();
      group.classList.add(...this.#classes(data.box));
      this.#groups.set(data.box, group);
      rows = Math.max(rows, depth + 1);
    }
    host.style.height = `${rows * ROW_HEIGHT}px`;
    byId("reset-zoom").disabled = zoomed === root;
    this.#root = root;
    this.#point(zoomed);
    return { hasMatch: Boolean(host.querySelector(".match")), matchedInZoom: zoomed.matched };
  }
}
