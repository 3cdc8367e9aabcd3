// Loads the page's data, and writes numbers as the terminal writes them.

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

/** Makes an element. Strings become text, so no name from the run is ever parsed as HTML. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function formatNumber(value) {
  const digits =
    Math.abs(value) >= 99.95 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return (value || 0).toLocaleString("en-US", digits);
}

function formatSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let power = 0;
  while (power < units.length - 1 && Math.abs(bytes) >= 1024 ** (power + 1)) power++;
  return `${formatNumber(bytes / 1024 ** power)} ${units[power]}`;
}

function formatAmount(unit, amount) {
  if (unit === "bytes") return formatSize(amount);
  const number = formatNumber(amount);
  return `${number} ${number === "1" ? unit.slice(0, -1) : unit}`;
}

function formatDuration(seconds) {
  const scales = [
    [1e-6, 1e-9, "ns"],
    [1e-3, 1e-6, "µs"],
    [1, 1e-3, "ms"],
    [120, 1, "s"],
    [7200, 60, "min"],
    [172800, 3600, "h"],
  ];
  const [, unitSeconds, unit] = scales.find(([limit]) => seconds < limit) ?? [0, 86400, "days"];
  return seconds ? `${formatNumber(seconds / unitSeconds)} ${unit}` : "0 s";
}

/** Words a process's progress: in iterations, or in seconds if its data are in clock ticks. */
function axisOf({ isClock, iterationsPerHour }) {
  const position = (iteration) => (isClock ? iteration / report.ticksPerSecond : iteration);
  const length = (iterations) =>
    isClock ? formatDuration(position(iterations)) : `${formatNumber(iterations)} iterations`;
  const rate = (unit, perIteration) => {
    const amount = perIteration * (isClock ? iterationsPerHour : 1);
    if (unit !== "bytes" && amount > 0 && amount < report.rareCount)
      return `one ${unit.slice(0, -1)} every ${length(1 / perIteration)}`;
    return `${formatAmount(unit, amount)} ${isClock ? "an hour" : "an iteration"}`;
  };
  return {
    noun: isClock ? "seconds" : "iterations",
    scale: isClock ? "seconds" : "count",
    position,
    rate,
  };
}

const formatShare = (share) => `${formatNumber(100 * share)}%`;
const signed = (value, format) =>
  `${value > 0 ? "+" : value < 0 ? "−" : ""}${format(Math.abs(value))}`;
