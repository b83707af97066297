// What the explorer and the choosers share. Users' text reaches the page only through textContent.
"use strict";
const $ = (id) => document.getElementById(id);
const signed = (x) => (x == null ? "–" : (x > 0 ? "+" : "") + x.toFixed(2).replace("-0.00", "0.00"));
// Small values keep three significant digits, since a probability or a KL may be tiny.
const precise = (x) => (!x || Math.abs(x) >= 0.1 ? signed(x) : (x > 0 ? "+" : "") + x.toPrecision(2));

function element(tag, text, parent, className) {
  const made = document.createElement(tag);
  made.textContent = text;
  if (className) made.className = className;
  parent.append(made);
  return made;
}

// The address holds all that is chosen, and the latest choice last. A page inside a notebook has no address of its own.
let state = new URLSearchParams(location.hash.slice(1));
const followers = []; // each shows its part of the state
const landings = new Map(); // by key, what brings a choice into view and gives it the focus
const latest = () => [...state.keys()].findLast((key) => landings.has(key));

// Sets some entries, and removes those whose value is null. Back undoes a step, but not each keystroke within it.
function remember(entries, isStep) {
  for (const [key, value] of entries) {
    state.delete(key);
    if (value != null) state.set(key, value);
  }
  if (location.protocol === "about:" || location.hash === "#" + state) return;
  history[isStep ? "pushState" : "replaceState"](null, "", "#" + state);
}

function follow() {
  for (const show of followers) show();
  landings.get(latest())?.();
}

function go(key, value) {
  remember([[key, value]], true);
  follow();
}

function land(box, focused = box) {
  if (focused.tabIndex < 0) focused.tabIndex = -1;
  box.scrollIntoView();
  focused.focus({ preventScroll: true });
}

landings.set("section", () => land($(state.get("section")) ?? document.body));
for (const link of document.querySelectorAll("a[data-section]")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go("section", link.dataset.section);
  };
}
addEventListener("hashchange", () => {
  state = new URLSearchParams(location.hash.slice(1));
  follow();
});
