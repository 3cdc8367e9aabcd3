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
  ];
  const [, unitSeconds, unit] = scales.find(([limit]) => seconds < limit) ?? [0, 3600, "h"];
  return seconds ? `${formatNumber(seconds / unitSeconds)} ${unit}` : "0 s";
}

/** Words a process's progress: in iterations, or in seconds if its data are in clock ticks. */
function axisOf({ isClock, iterationsPerHour }) {
  return {
    noun: isClock ? "seconds" : "iterations",
    scale: isClock ? "seconds" : "count",
    position: (iteration) => (isClock ? iteration / report.ticksPerSecond : iteration),
    rate: (perIteration, format) =>
      isClock
        ? `${format(perIteration * iterationsPerHour)} an hour`
        : `${format(perIteration)} an iteration`,
  };
}

const formatShare = (share) => `${formatNumber(100 * share)}%`;
const signed = (value, format) =>
  `${value > 0 ? "+" : value < 0 ? "−" : ""}${format(Math.abs(value))}`;
