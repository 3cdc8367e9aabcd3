// Charts a tree's processes together, beside the cgroup that the OOM killer goes by.

function drawCgroup(host, tree, chart) {
  const { cgroup_charge: charge, cgroup_page_cache: cache, cgroup_shared_memory: shared } = tree;
  // The kernel's counters are read one after another, so the parts can pass the whole.
  const less = (whole, part) =>
    whole.map((each, at) => (each === null ? null : Math.max(0, each - part[at])));
  const uncached = less(charge, cache);
  const rest = less(uncached, shared);
  drawPlot(host, {
    ...chart,
    title: "The cgroup's charge",
    limit: tree.cgroup_limit.at(-1),
    lines: [
      { label: "cgroup charge", colour: "ink", width: 1, values: charge },
      { label: "Page cache", colour: "files", values: cache, heights: charge },
      { label: "Shared memory", colour: "mappings", values: shared, heights: uncached },
      { label: "All else", colour: "native_heap", values: rest, heights: rest },
    ]
      .map((line) => ({ ...line, filled: Boolean(line.heights) }))
      .reverse(),
  });
}

/** Shows the tree that the process is in, if it is in one. */
function drawTree(processIndex) {
  for (const button of document.querySelectorAll("[data-shows]"))
    button.ariaPressed = Number(button.dataset.shows) === processIndex;
  for (const section of document.querySelectorAll("[data-tree]")) {
    section.hidden = !section.querySelector(`[data-shows="${processIndex}"]`);
    const tree = report.trees[section.dataset.tree];
    if (section.hidden || tree.seconds.length < 2) continue;
    const chart = {
      xs: tree.seconds,
      xScale: SCALES.seconds,
      yScale: SCALES.bytes,
      describeX: (at) => `${tree.processes[at]} running at ${formatDuration(tree.seconds[at])}`,
      syncKey: "tree",
      labelsMarks: true,
      height: 170,
    };
    drawPlot(section.querySelector(".tree-chart"), {
      ...chart,
      title: "All processes together",
      lines: [
        { label: "PSS, shared pages once", values: tree.pss, width: 2.5, ...lineStyle(0) },
        { label: "RSS, summed", values: tree.rss, ...lineStyle(1) },
      ],
    });
    if (tree.cgroup_charge.some(Boolean))
      drawCgroup(section.querySelector(".cgroup-chart"), tree, chart);
  }
}
