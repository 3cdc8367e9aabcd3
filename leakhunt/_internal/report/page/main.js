// Starts the page, and redraws it for another process, theme or width.

const COPIED_NOTICE_MILLISECONDS = 1500;

const explorer = new Explorer();
const timeline = new Timeline((stretch) => explorer.showStretch(stretch));
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let shownIndex;

function showProcess(index) {
  shownIndex = index;
  for (const part of document.querySelectorAll("[data-process]"))
    part.hidden = Number(part.dataset.process) !== index;
  drawEvidence(index);
  drawWatch(index);
  drawTree(index);
  timeline.show(report.processes[index]);
  explorer.show(report.processes[index]);
}

function redraw() {
  drawEvidence(shownIndex);
  drawWatch(shownIndex);
  drawTree(shownIndex);
  timeline.draw();
  explorer.draw();
}

async function copy(button) {
  const text = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent.trimEnd());
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard, so the text is selected for the reader.
    getSelection().selectAllChildren(text);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), COPIED_NOTICE_MILLISECONDS);
}

for (const button of document.querySelectorAll(".copy")) button.onclick = () => copy(button);
for (const card of document.querySelectorAll(".verdict .card"))
  card.ontoggle = () => drawEvidence(shownIndex);
byId("process")?.addEventListener("change", (event) => showProcess(Number(event.target.value)));
for (const button of document.querySelectorAll("[data-shows]"))
  button.onclick = () => {
    if (byId("process")) byId("process").value = button.dataset.shows;
    showProcess(Number(button.dataset.shows));
    scrollTo(0, 0);
  };
prefersDark.onchange = redraw;
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  redraw();
};

// A browser restores the switcher when the page is reloaded.
showProcess(Number(byId("process")?.value ?? report.first));

let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (document.body.clientWidth === drawnWidth) return;
  drawnWidth = document.body.clientWidth;
  redraw();
});
