// What the explorer and the choosers share. Users' text reaches the page only through textContent.
"use strict";
const $ = (id) => document.getElementById(id);
const signed = (x) => (x == null ? "–" : (x > 0 ? "+" : "") + x.toFixed(2).replace("-0.00", "0.00"));
// Small values keep three significant digits, since a probability or a KL may be tiny.
const precise = (x) => (!x || Math.abs(x) >= 0.1 ? signed(x) : (x > 0 ? "+" : "") + x.toPrecision(2));

function element(tag, text, parent) {
  const made = document.createElement(tag);
  made.textContent = text;
  parent.append(made);
  return made;
}

const address = () => new URLSearchParams(location.hash.slice(1));

// Sets some entries of the address, and removes those whose value is null.
function remember(entries) {
  if (location.protocol === "about:") return; // a page inside a notebook has no address of its own
  const state = address();
  for (const [key, value] of entries) value == null ? state.delete(key) : state.set(key, value);
  history.replaceState(null, "", "#" + state);
}
