// The explorer. Users' text reaches the page only through textContent, and Plotly only through plain().
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const PAGE = 100;
const all = data.prompt.map((_, i) => i);
const joined = (pieces) => pieces.map(([text]) => text).join("");
const questions = data.pieces.map(([, question]) => joined(question));
const haystack = all.map((i) => `${data.prompt[i]}\n${questions[i]}`.toLowerCase());
const spansOf = (i) => data.pieces[i].flat().filter((piece) => piece.length > 1);
const words = (name) => name.replaceAll("_", " ").replace(/^mlp$/, "MLP");
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const signed = (x) => (x > 0 ? "+" : "") + x.toFixed(2);
let matches = all;
let selected;

function element(tag, text, parent) {
  const made = document.createElement(tag);
  made.textContent = text;
  parent.append(made);
  return made;
}

const orders = { "as given": (a, b) => a - b };
if (data.regime) {
  orders["most fragile first"] = (a, b) =>
    data.tail_flips[b] - data.tail_flips[a] || data.tail_boundary[a] - data.tail_boundary[b];
  orders["most settled first"] = (a, b) => orders["most fragile first"](b, a);
  orders["lowest final margin first"] = (a, b) => data.margin[a].at(-1) - data.margin[b].at(-1);
}
for (const name of Object.keys(orders)) element("option", name, $("sort"));

const hasEffects = all.map((i) => (spansOf(i).length ? "measured" : "not measured"));
const fields = [
  ...(data.regime ? [["regime", data.regime]] : []),
  ...(hasEffects.includes("measured") ? [["span effects", hasEffects]] : []),
].map(([name, values]) => [name, name, values]);
fields.push(...data.fields.map(([name, values]) => [`field.${name}`, name, values]));

// A field with few values gets a menu, and one with many a box to type in. Its value is null where it keeps all.
const filters = fields.map(([key, name, values]) => {
  const distinct = [...new Set(values)].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const isMenu = distinct.length <= 100;
  const input = element(isMenu ? "select" : "input", "", element("label", `${name} `, $("filters")));
  input.dataset.field = name;
  if (!isMenu) {
    const keeps = (i) => values[i].toLowerCase().includes(input.value.trim().toLowerCase());
    return { key, keeps, get: () => input.value || null, set: (value) => (input.value = value ?? "") };
  }
  for (const value of ["all", ...distinct]) {
    element("option", key === "regime" ? words(value) : value || "(empty)", input).value = value;
  }
  const get = () => distinct[input.selectedIndex - 1] ?? null;
  const set = (value) => (input.selectedIndex = distinct.indexOf(value) + 1);
  return { key, keeps: (i) => input.selectedIndex === 0 || values[i] === get(), get, set };
});

function writeAddress() {
  const state = [
    ["prompt", data.prompt[selected]],
    ["search", $("search").value || null],
    ["sort", $("sort").selectedIndex ? $("sort").value : null],
    ...filters.map(({ key, get }) => [key, get()]),
  ];
  // A page inside a notebook has no address of its own.
  if (location.protocol === "about:") return;
  history.replaceState(null, "", "#" + new URLSearchParams(state.filter(([, value]) => value != null)));
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  $("search").value = state.get("search") ?? "";
  $("sort").selectedIndex = Math.max(0, Object.keys(orders).indexOf(state.get("sort")));
  for (const { key, set } of filters) set(state.get(key));
  update(data.prompt.indexOf(state.get("prompt")));
  if (state.has("prompt")) $("controls").scrollIntoView();
}

// The cuts of one chain share their question, so each later one shows the last sentence that it has read.
function rowText(i) {
  if (data.sentence?.[i]) return `… ${data.sentence[i]}`;
  return questions[i].trim() || data.scores?.[i][0]?.[0] || "";
}

function addRows() {
  const shown = $("rows").children.length;
  for (const i of matches.slice(shown, shown + PAGE)) {
    const row = element("button", "", $("rows"));
    element("span", rowText(i).slice(0, 160), row);
    const notes = data.regime ? [words(data.regime[i]), `margin ${signed(data.margin[i].at(-1))}`] : [];
    if (data.step) notes.unshift(`after ${data.step[i]} sentence(s)`);
    if (hasEffects[i] === "measured") notes.push("span effects");
    element("small", [...notes, data.prompt[i]].join(" · "), row).className = "note";
    if (data.regime) row.style.borderLeftColor = data.colors[data.regime[i]];
    row.dataset.index = i;
    row.onclick = () => select(i);
  }
  $("more").hidden = shown + PAGE >= matches.length;
}

function update(wanted) {
  const query = $("search").value.toLowerCase().split(/\s+/);
  matches = all.filter((i) => query.every((word) => haystack[i].includes(word)) && filters.every(({ keeps }) => keeps(i)));
  matches.sort(orders[$("sort").value]);
  $("count").textContent = `${matches.length} of ${all.length} ${data.rows}`;
  $("rows").replaceChildren();
  $("list").scrollTop = 0;
  addRows();
  $("detail").hidden = !matches.length;
  select(matches.includes(wanted) ? wanted : matches[0]);
}

// All charts have the same margins and range, so that a layer is at one place in each. They leave swipes to the page.
function draw(id, traces, yaxis) {
  $(id).hidden = !traces.length;
  if (!traces.length) return;
  const nLayers = Math.max(data.layers, ...(data.conditions ?? []).map(([, , margins]) => margins[0].length));
  const entryWidth = 50 + 6.5 * Math.max(...traces.map(({ name }) => name.length)); // Plotly makes all equally wide
  const perLine = Math.max(1, Math.floor(($(id).clientWidth - 60) / entryWidth));
  const top = 14 + 20 * Math.min(8, Math.ceil(traces.length / perLine));
  const layout = {
    height: 205 + top, margin: { l: 52, r: 8, t: top, b: 36, autoexpand: false }, font: { size: 11 },
    barmode: "relative", hovermode: "x unified", dragmode: false, showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: {
      title: { text: "Layer" },
      zeroline: false,
      range: [-0.5, nLayers - 0.5],
      dtick: Math.ceil(nLayers / 12),
      fixedrange: true,
    },
    yaxis: { ...yaxis, title: { text: yaxis.title }, fixedrange: true },
  };
  Plotly.react($(id), traces, layout, { displayModeBar: false, responsive: true });
}

function showText(i) {
  const spans = spansOf(i);
  const largest = Math.max(...spans.map((piece) => Math.abs(piece[2])), 1e-9);
  ["before", "text"].forEach((id, part) => {
    $(id).replaceChildren();
    for (const [text, name, effect] of data.pieces[i][part]) {
      const span = element("span", text, $(id));
      if (name === undefined) continue;
      span.style.background = `rgba(${effect > 0 ? "0,114,178" : "213,94,0"},${(0.5 * Math.abs(effect)) / largest})`;
      span.title = `${name}: ${signed(effect)}`;
    }
  });
  $("choices").replaceChildren();
  for (const [name, isAnswer] of data.has_choices ? data.scores[i] : []) {
    element("li", name + (isAnswer ? " (answer)" : ""), $("choices"));
  }
  $("opening").hidden = !data.pieces[i][0].length;
  const listed = [...new Set(spans.map(([, name, effect]) => `${name} ${signed(effect)}`))].join(", ");
  $("effects").textContent = listed && `What removing each span costs the answer's lead (blue helped, red hurt): ${listed}`;
}

function showScores(i) {
  if (data.rank) {
    const line = { y: data.rank[i], mode: "lines+markers", name: "the answer's rank in the vocabulary" };
    return draw("scores", [line], { title: "Rank", type: "log", autorange: "reversed", dtick: 1 });
  }
  const lines = (data.scores?.[i] ?? []).map(([name, isAnswer, y], place) => {
    const line = { color: data.cycle[place % data.cycle.length], width: isAnswer ? 3.5 : 1.5 };
    return { y, line, mode: "lines", name: plain(shortened(name, isAnswer ? 14 : 22)) + (isAnswer ? " (answer)" : "") };
  });
  draw("scores", lines, { title: `Score − mean (${data.unit})` });
}

function showTerms(i) {
  const opacity = data.conditions?.length ? 0.35 : 1; // the conditions' lines have the same colours
  const traces = (data.components ?? []).map((name, component) => (
    { y: data.terms[i][component], x0: 1, type: "bar", name: words(name), opacity, marker: { color: data.colors[name] } }
  ));
  const alone = data.margin ? [["margin", "#222", data.margin]] : [];
  const margins = data.conditions?.length ? data.conditions : alone;
  for (const [name, color, margin] of margins) {
    traces.push({ y: margin[i], mode: "lines+markers", name: plain(shortened(name, 22)), line: { color } });
  }
  draw("terms", traces, { title: "Margin, and its changes" });
}

function showChain(i) {
  const cuts = data.step ? all.filter((other) => data.parent[other] === data.parent[i]) : [];
  const map = {
    type: "heatmap", z: cuts.map((cut) => data.margin[cut]), y: cuts.map((cut) => Number(data.step[cut])), zmid: 0,
    colorscale: [[0, "#b2182b"], [0.5, "#ffffff"], [1, "#2166ac"]], showscale: false, showlegend: true,
    name: "margin after each cut: blue above 0, red below",
    text: cuts.map((cut) => data.margin[cut].map(() => plain(shortened(data.sentence[cut], 60)))),
    hovertemplate: "%{z}<br>%{text}<extra></extra>",
  };
  draw("chain", cuts.length ? [map] : [], { title: "Sentences read", autorange: "reversed", tickformat: "d", nticks: cuts.length });
}

function showTopTokens(i) {
  $("top").hidden = !data.top;
  const table = $("top").querySelector("table");
  table.replaceChildren();
  for (const [layer, tokens] of [...(data.top?.[i] ?? []).entries()].reverse()) {
    const row = element("tr", "", table);
    element("th", layer, row);
    tokens.forEach((token, rank) => {
      const percent = data.percent[i][layer][rank];
      element("td", `${data.tokens[token]} ${percent}%`, row).style.background = `rgba(0,114,178,${percent / 200})`;
    });
  }
}

function select(i) {
  selected = i;
  writeAddress();
  if (i === undefined) return;
  const place = matches.indexOf(i);
  while ($("rows").children.length <= place) addRows();
  for (const row of $("rows").children) row.setAttribute("aria-pressed", Number(row.dataset.index) === i);
  const { offsetTop, offsetHeight } = $("rows").children[place];
  const list = $("list");
  list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
  const facts = [["id", data.prompt[i]], ["answer", data.answer?.[i]], ["prediction", data.prediction?.[i]]];
  if (data.regime) facts.push(["regime", words(data.regime[i])], ["commits at layer", data.commitment_layer[i] ?? "none"]);
  facts.push(...data.fields.map(([name, values]) => [name, values[i]]));
  $("facts").textContent = facts.filter(([, value]) => (value ?? "") !== "").map((fact) => fact.join(": ")).join(" · ");
  for (const show of [showText, showScores, showTerms, showChain, showTopTokens]) show(i);
}

function onKey(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const isInTheExplorer = event.target.closest("#explorer, #search");
  if (!step || !isInTheExplorer) return;
  event.preventDefault();
  const place = matches.indexOf(selected) + step;
  if (!(place in matches)) return;
  select(matches[place]);
  $("rows").children[place].focus({ preventScroll: true });
}

$("controls").oninput = () => update();
$("controls").onsubmit = (event) => event.preventDefault();
$("more").onclick = addRows;
$("explorer").tabIndex = -1;
document.onkeydown = onKey;
window.onhashchange = readAddress;
readAddress();
document.body.dataset.ready = "true";
