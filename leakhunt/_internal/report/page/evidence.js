// Draws the small charts beside the verdict and beside each finding.

function drawLevel(host, process, { unit, live, fit }) {
  const [{ timeline }, axis] = [process, axisOf(process)];
  const lines = [{ label: "Measured", colour: "line-1", values: live, width: 2.5 }];
  if (fit) {
    const fitted = (at) => fit.at_iteration_zero + fit.per_iteration * at;
    lines.push({
      label: "Fitted",
      colour: "ink",
      dash: DASH,
      width: 1.25,
      fixedText: axis.rate(unit, fit.per_iteration),
      values: timeline.iteration.map((at) =>
        at >= fit.since_iteration && fitted(at) >= 0 ? fitted(at) : null,
      ),
    });
  }
  const yScale = unit === "bytes" ? SCALES.bytes : SCALES.count;
  drawPlot(host, {
    title: `Live amount ${process.isClock ? "over time" : "by iteration"}`,
    xs: timeline.iteration.map(axis.position),
    lines,
    xScale: SCALES[axis.scale],
    yScale,
    height: 135,
  });
}

function drawAges(host, process, { unit, period_edges, survivors }) {
  const axis = axisOf(process);
  const [edges, xScale] = [period_edges.map(axis.position), SCALES[axis.scale]];
  const noun = unit === "bytes" ? "Blocks" : unit === "threads" ? "Threads" : "Descriptors";
  drawPlot(host, {
    title: "Survivors by age",
    xs: survivors.map((_, index) => (edges[index] + edges[index + 1]) / 2),
    xRange: [0, edges.at(-1)],
    lines: [
      {
        label: `${noun} by ${process.isClock ? "time" : "iteration"} of birth, oldest first`,
        colour: "line-0",
        values: survivors,
        bars: true,
      },
    ],
    describeX: (index) => `from ${xScale.format(edges[index])}`,
    xScale,
    yScale: SCALES.count,
    height: 105,
  });
}

/** A chart needs its width, so one in a closed card is drawn when that opens. */
function drawEvidence(processIndex) {
  const process = report.processes[processIndex];
  const section = document.querySelector(`.verdict[data-process="${processIndex}"]`);
  for (const host of section.querySelectorAll(".evidence")) {
    if (host.closest("details:not([open])")) continue;
    const evidence = report.evidence[processIndex][host.dataset.card];
    drawLevel(host.querySelector(".level"), process, evidence);
    if (evidence.survivors.some(Boolean)) drawAges(host.querySelector(".ages"), process, evidence);
  }
}
