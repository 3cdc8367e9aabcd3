// GPU memory and utilisation, on the timeline's axis. What is unknown is a gap, never zero.

/** `draw` is the timeline's own. A series with no known value gets no chart. */
function drawGpuCharts({ gpu }, draw) {
  const wanted = [
    ["gpu-memory-chart", "GPU memory", gpu?.memory, { yScale: SCALES.bytes, height: 90 }],
    [
      "gpu-utilisation-chart",
      "GPU utilisation, by all processes",
      gpu?.utilisation,
      { yScale: SCALES.share, yMost: 1 },
    ],
  ];
  return wanted.flatMap(([id, label, values, chart]) => {
    byId(id).hidden = !values?.some((value) => value !== null);
    if (byId(id).hidden) return [];
    return [draw(id, [{ label, values, ...lineStyle(0) }], { title: label, ...chart })];
  });
}
