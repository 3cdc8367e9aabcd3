// Keeps all that the reader chose in the URL, so that Back, a reload and a link show the same view.
//
// Only choices are kept, and never defaults. A choice that one process has no use for, such as a
// stage that it lacks, is passed over there and applies again to the next process.

const choices = {
  /** Returns the text that was chosen for `name`, or null. */
  get(name) {
    return new URLSearchParams(location.hash.slice(1)).get(name);
  },

  /** Records changes, where null removes a choice. Back undoes a change that `isNewPage`. */
  set(changes, { isNewPage = false } = {}) {
    const all = new URLSearchParams(location.hash.slice(1));
    for (const [name, value] of Object.entries(changes)) {
      if (value === null) all.delete(name);
      else all.set(name, value);
    }
    const url = new URL(location);
    url.hash = all;
    history[isNewPage ? "pushState" : "replaceState"](null, "", url);
  },
};

/** Returns the name that a menu is set to, or null for its first option, such as "all". */
function chosenIn(menu) {
  return menu.names[menu.value] ?? null;
}

/** Fills a menu and returns its setting. Values are numbers, since a name may be any text. */
function fillMenu(id, names, { firstLabel, usual = null }) {
  const menu = byId(id);
  const setting = names.includes(choices.get(id)) ? choices.get(id) : usual;
  menu.names = names;
  menu.replaceChildren(
    ...(firstLabel ? [new Option(firstLabel, "none")] : []),
    ...names.map((name, index) => new Option(name || "(none)", index, false, name === setting)),
  );
  return chosenIn(menu);
}

/** Ticks a checkbox as the reader chose, or else as is `usual`, and returns whether it is ticked. */
function restoreCheckbox(id, usual = false) {
  byId(id).checked = choices.get(id) === null ? usual : choices.get(id) === "true";
  return byId(id).checked;
}

/** Records what a control has just been set to. */
function recordControl(control) {
  const { id, name, type, checked, value } = control;
  const setting = control.names ? chosenIn(control) : type === "checkbox" ? checked : value || null;
  choices.set({ [id || name]: setting });
}
