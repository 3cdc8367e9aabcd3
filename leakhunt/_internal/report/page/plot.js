// Draws one chart by uPlot, with a legend that reads out the values under the cursor.

const AXIS_FONT = "12px system-ui, sans-serif";
const Y_AXIS_WIDTH = 66;
const DASH = [6, 4];
const DOTS = [2, 3];
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) =>
  [1, 2, 5].map((each) => each * 10 ** power),
).flat();
const CLOCK_STEPS = [2, 5, 10, 20, 60, 120, 300, 600, 1200, 3600, 7200, 21600, 43200, 86400];
const LEAST_DRAG_PIXELS = 4;
const WEEK_SECONDS = 604800;
const SUBSECOND_STEPS = WHOLE_STEPS.slice(0, 28).map((each) => each / 1e9);

const SCALES = {
  bytes: { format: formatSize, steps: BYTE_STEPS },
  count: { format: formatNumber, steps: WHOLE_STEPS },
  seconds: { format: formatDuration, steps: [...SUBSECOND_STEPS, ...CLOCK_STEPS, WEEK_SECONDS] },
  share: { format: formatShare, steps: WHOLE_STEPS.map((each) => each / 100) },
};

const plotsByHost = new Map();

/** Resolves a CSS colour variable, since a canvas knows nothing of variables or of the theme. */
function colour(name) {
  const probe = document.body.appendChild(element("span", ""));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

/** Returns the value at `x` on the line through the points, or null beyond its ends. */
function interpolate(xs, ys, x) {
  if (x < xs[0] || x > xs.at(-1)) return null;
  const after = xs.findIndex((each) => each >= x);
  if (xs[after] === x) return ys[after];
  const share = (x - xs[after - 1]) / (xs[after] - xs[after - 1]);
  return ys[after - 1] + share * (ys[after] - ys[after - 1]);
}

function legendItem(line) {
  const pattern = line.dash === DOTS ? "dotted" : line.dash ? "dashed" : "";
  const swatch = element("i", line.filled || line.bars ? "" : `line ${pattern}`);
  swatch.style.setProperty("--frame", `var(--${line.colour})`);
  return element("li", "", swatch, `${line.label} `, element("b", ""));
}

function seriesOptions(line) {
  const paint = colour(line.colour);
  const common = { stroke: paint, points: { show: false } };
  if (line.bars)
    return { ...common, fill: paint, width: 0, paths: charts.uPlot.paths.bars({ size: [0.85] }) };
  // A hairline in the page's colour parts neighbouring bands whatever their hues.
  if (line.filled) return { ...common, fill: paint, stroke: colour("page"), width: 0.5 };
  return {
    ...common,
    width: line.width ?? 1.75,
    dash: line.dash?.map((each) => each * devicePixelRatio),
  };
}

function axisOptions(scale, extra) {
  const rule = { stroke: colour("rule"), width: 1 };
  return {
    stroke: colour("faint"),
    font: AXIS_FONT,
    grid: rule,
    ticks: { show: false },
    incrs: scale.steps,
    values: (_, ticks) => ticks.map(scale.format),
    ...extra,
  };
}

function drawLabel(plot, text, x, y, align, paint) {
  const { ctx } = plot;
  ctx.font = `${12 * devicePixelRatio}px system-ui, sans-serif`;
  Object.assign(ctx, { textAlign: align, textBaseline: "bottom", fillStyle: colour(paint) });
  ctx.fillText(text, x, y - 3 * devicePixelRatio);
}

/** Names each band that is thick enough at the end of the run, so that none is told by hue alone. */
function labelBands(plot, { xs, lines }) {
  const { ctx } = plot;
  let floor = plot.valToPos(0, "y", true);
  ctx.save();
  ctx.font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
  Object.assign(ctx, { textAlign: "left", textBaseline: "middle" });
  for (const { label, heights } of lines.filter((line) => line.filled)) {
    const last = heights.findLastIndex((height) => height !== null);
    const ceiling = plot.valToPos(heights[last], "y", true);
    const [padding, height] = [4 * devicePixelRatio, 14 * devicePixelRatio];
    if (floor - ceiling > height + padding) {
      const width = ctx.measureText(label).width + 2 * padding;
      const left = Math.max(plot.bbox.left, plot.valToPos(xs[last], "x", true) - width - padding);
      const middle = (floor + ceiling) / 2;
      ctx.fillStyle = colour("page");
      ctx.fillRect(left, middle - height / 2, width, height);
      ctx.fillStyle = colour("ink");
      ctx.fillText(label, left + padding, middle + devicePixelRatio);
    }
    floor = ceiling;
  }
  ctx.restore();
}

function drawMarks(plot, { warmUpUntil, limit, labelsMarks, yScale }) {
  const { ctx, bbox } = plot;
  ctx.save();
  if (warmUpUntil > 0) {
    const width = Math.max(2, plot.valToPos(warmUpUntil, "x", true) - bbox.left);
    ctx.fillStyle = colour("warm-up");
    ctx.fillRect(bbox.left, bbox.top, width, bbox.height);
    ctx.fillStyle = colour("faint");
    ctx.fillRect(bbox.left + width, bbox.top, 1, bbox.height);
    if (labelsMarks) drawLabel(plot, "warm-up", bbox.left, bbox.top, "left", "faint");
  }
  if (limit) {
    const isInRange = limit <= plot.scales.y.max;
    const y = isInRange ? plot.valToPos(limit, "y", true) : bbox.top;
    ctx.fillStyle = colour("bad");
    if (isInRange) ctx.fillRect(bbox.left, y, bbox.width, 2 * devicePixelRatio);
    const text = `limit ${yScale.format(limit)}${isInRange ? "" : " ↑"}`;
    drawLabel(plot, text, bbox.left + bbox.width, y, "right", isInRange ? "bad" : "faint");
  }
  ctx.restore();
}

/** Chooses the y range. It leaves out a limit so far above the data that it would flatten them. */
function yRange({ limit, yMost }, least, most) {
  const top = Math.max(yMost ?? most ?? 0, limit && limit < 3 * most ? limit : 0);
  return [Math.min(0, 1.08 * (least ?? 0)), 1.08 * top || 1];
}

function moveCursorByKeys(host, plot, xs) {
  host.onkeydown = (event) => {
    const index = plot.cursor.idx ?? xs.length - 1;
    const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: xs.length - 1 };
    const wanted = moves[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    const x = xs[Math.max(0, Math.min(xs.length - 1, wanted))];
    plot.setCursor({ left: plot.valToPos(x, "x"), top: 1 }, true, true);
  };
}

function markSelection(plot, left, right) {
  plot.setSelect({ left, width: right - left, top: 0, height: plot.over.clientHeight }, false);
}

/** uPlot's own dragging knows only the mouse. Pointer events are the same for a finger or a pen. */
function selectByDragging(plot, { onSelect, onNoSelection }) {
  const { over } = plot;
  let start = null;
  const placeOf = ({ clientX }) =>
    Math.max(0, Math.min(over.clientWidth, clientX - over.getBoundingClientRect().left));
  const endsAt = (event) => [start, placeOf(event)].sort((one, other) => one - other);
  over.onpointerdown = (event) => {
    if (event.button !== 0) return;
    start = placeOf(event);
    over.setPointerCapture(event.pointerId);
  };
  over.onpointermove = (event) => {
    if (start !== null) markSelection(plot, ...endsAt(event));
  };
  over.onpointerup = over.onpointercancel = (event) => {
    if (start === null) return;
    const [left, right] = endsAt(event);
    start = null;
    if (event.type === "pointercancel" || right - left < LEAST_DRAG_PIXELS) onNoSelection();
    else onSelect(plot.posToVal(left, "x"), plot.posToVal(right, "x"));
  };
}

/**
 * Replaces what `host` shows. Each of `chart.lines` has a label, a colour and values; where it
 * is stacked, `heights` are drawn and `values` are read out.
 */
function drawPlot(host, chart) {
  const { xs, lines, xScale, yScale } = chart;
  plotsByHost.get(host)?.destroy();
  const items = lines.map(legendItem);
  const position = element("li", "");
  host.replaceChildren(element("ul", "legend", ...items, position));
  Object.assign(host, {
    tabIndex: 0,
    role: "group",
    ariaLabel: `${chart.title}. Arrow keys read its values.`,
  });

  const describeX = chart.describeX ?? ((index) => `at ${xScale.format(xs[index])}`);
  const readOut = (index) => {
    lines.forEach((line, at) => {
      const value =
        index == null ? line.values.findLast((each) => each != null) : line.values[index];
      const isQuiet = value == null || (index == null && line.bars);
      items[at].lastChild.textContent = line.fixedText ?? (isQuiet ? "" : yScale.format(value));
    });
    position.textContent = index == null ? "" : describeX(index);
  };
  // The legend may not grow as it is read, or the chart would move from under the pointer.
  readOut(null);
  position.textContent = describeX(xs.length - 1);
  host.firstChild.style.height = `${host.firstChild.offsetHeight}px`;
  readOut(null);

  // Each band is filled down to zero, so the highest is painted first.
  const painted = lines.filter((line) => line.filled).reverse();
  for (const line of lines.filter((each) => !each.filled)) {
    // An outline keeps a line visible where it crosses a band of its own hue.
    if (line.outlined) painted.push({ values: line.values, colour: "page", width: line.width + 2 });
    painted.push(line);
  }
  const plot = new charts.uPlot(
    {
      width: host.clientWidth,
      height: chart.height,
      padding: [chart.labelsMarks ? 20 : 8, 24, chart.hidesXAxis ? 8 : 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        sync: {
          key: chart.syncKey,
          filters: { pub: (type) => type === "mousemove" || type === "mouseleave" },
        },
        bind: { mousedown: () => null, dblclick: () => null },
      },
      scales: {
        x: { time: false, range: chart.xRange ?? [xs[0], xs.at(-1)] },
        y: { range: (_, least, most) => yRange(chart, least, most) },
      },
      axes: [
        axisOptions(xScale, {
          space: 80,
          size: 24,
          ...(chart.hidesXAxis && { size: 0, values: () => [] }),
        }),
        axisOptions(yScale, { space: chart.height < 130 ? 18 : 30, size: Y_AXIS_WIDTH }),
      ],
      series: [{}, ...painted.map(seriesOptions)],
      hooks: {
        draw: [(drawn) => drawMarks(drawn, chart), (drawn) => labelBands(drawn, chart)],
        setCursor: [(drawn) => readOut(drawn.cursor.idx)],
      },
    },
    [xs, ...painted.map((line) => line.heights ?? line.values)],
    host,
  );
  plotsByHost.set(host, plot);
  moveCursorByKeys(host, plot, xs);
  if (chart.onSelect) selectByDragging(plot, chart);
  return plot;
}
