// A process that was watched from outside: its memory by kind of mapping, and its exact counts.

const RESIDENT_COLOURS = {
  heap: "native_heap",
  anonymous: "python_heap",
  stacks: "stacks",
  files: "files",
  shared: "mappings",
  swap: "unexplained",
};

function drawWatch(processIndex) {
  const { watch, memoryLimit } = report.processes[processIndex];
  if (!watch || watch.memory.seconds.length < 2) return;
  const section = document.querySelector(`.verdict[data-process="${processIndex}"]`);
  const shared = {
    xScale: SCALES.seconds,
    xRange: [0, watch.memory.seconds.at(-1)],
    syncKey: "watch",
  };
  let heights = watch.memory.seconds.map(() => 0);
  drawPlot(section.querySelector(".watched-memory"), {
    ...shared,
    title: "Memory by kind of mapping",
    xs: watch.memory.seconds,
    lines: watch.memory.bands.map(([kind, label, values]) => {
      heights = heights.map((below, at) => below + values[at]);
      return { label, colour: RESIDENT_COLOURS[kind], values, heights, filled: true };
    }),
    yScale: SCALES.bytes,
    limit: memoryLimit,
    labelsMarks: true,
    height: 230,
  });
  section.querySelectorAll(".watched-count").forEach((host, index) => {
    const { seconds, lines } = watch.counts[index];
    if (seconds.length < 2) return;
    drawPlot(host, {
      ...shared,
      title: lines[0][0],
      xs: seconds,
      lines: lines.map(([label, values], at) => ({ label, values, ...lineStyle(at) })),
      yScale: SCALES.count,
      height: 90,
    });
  });
}
