// Starts the page, and redraws it for another process, theme or width.

const COPIED_NOTICE_MILLISECONDS = 1500;

const explorer = new Explorer();
const showStacks = () => explorer.show(report.processes[shownIndex], timeline.period);
const timeline = new Timeline(showStacks);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let shownIndex;

/** Draws the whole page from the choices in its URL. */
function showChoices() {
  const own = report.processes.slice(0, report.evidence.length); // the rest are another run's
  const chosenIndex = own.findIndex(({ label }) => label === choices.get("process"));
  shownIndex = chosenIndex < 0 ? report.first : chosenIndex;
  if (byId("process")) byId("process").value = shownIndex;
  for (const part of document.querySelectorAll("[data-process]"))
    part.hidden = Number(part.dataset.process) !== shownIndex;
  drawEvidence(shownIndex);
  drawWatch(shownIndex);
  drawTree(shownIndex);
  timeline.show(report.processes[shownIndex]);
  showStacks();
}

function chooseProcess(index) {
  choices.set({ process: report.processes[index].label }, { isNewPage: true });
  showChoices();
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
byId("process")?.addEventListener("change", (event) => chooseProcess(event.target.value));
for (const button of document.querySelectorAll("[data-shows]"))
  button.onclick = () => {
    chooseProcess(button.dataset.shows);
    scrollTo(0, 0);
  };
// Following a link within the page would replace the choices in the URL.
for (const link of document.querySelectorAll('a[href^="#"]'))
  link.onclick = (event) => {
    event.preventDefault();
    byId(link.hash.slice(1)).scrollIntoView();
  };
prefersDark.onchange = redraw;
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  redraw();
};

addEventListener("popstate", showChoices);
showChoices();

let drawnWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (document.body.clientWidth === drawnWidth) return;
  drawnWidth = document.body.clientWidth;
  redraw();
});
