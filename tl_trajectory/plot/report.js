// The explorer. Users' text reaches the page only through textContent, and Plotly only through plain().
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const PAGE = 100;
const all = data.prompt.map((_, i) => i);
const textOf = (i) => (data.text ? data.text[i] : data.prompt[i]);
const haystack = all.map((i) => `${data.prompt[i]}\n${textOf(i)}`.toLowerCase());
const words = (name) => name.replaceAll("_", " ").replace(/^mlp$/, "MLP");
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const signed = (x) => (x > 0 ? "+" : "") + x.toFixed(2);
let matches = all;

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

// A field with few values gets a menu, and one with many a box to type in.
const filters = [...(data.regime ? [["regime", data.regime]] : []), ...data.fields].map(([name, values]) => {
  const distinct = [...new Set(values)].sort();
  const isMenu = distinct.length <= 100;
  const input = element(isMenu ? "select" : "input", "", element("label", `${name} `, $("filters")));
  input.dataset.field = name;
  if (!isMenu) return (i) => values[i].toLowerCase().includes(input.value.toLowerCase());
  for (const value of ["all", ...distinct]) element("option", value || "(empty)", input);
  return (i) => input.selectedIndex === 0 || values[i] === distinct[input.selectedIndex - 1];
});

// Prompts often share a long opening, so the list shows each from the last paragraph that it begins like another.
const preview = (() => {
  const texts = [...new Set(all.map(textOf))].sort();
  const start = new Map(texts.map((text) => [text, 0]));
  texts.slice(1).forEach((second, place) => {
    const first = texts[place];
    let n = 0;
    while (first[n] === second[n]) n++;
    const paragraph = first.slice(0, n).lastIndexOf("\n\n") + 1;
    for (const text of [first, second]) start.set(text, Math.max(start.get(text), paragraph));
  });
  return (i) => textOf(i).substr(start.get(textOf(i)), 160).trim();
})();

function addRows() {
  const shown = $("rows").children.length;
  for (const i of matches.slice(shown, shown + PAGE)) {
    const row = element("button", "", $("rows"));
    element("span", preview(i), row);
    const state = data.regime ? `${words(data.regime[i])} · margin ${signed(data.margin[i].at(-1))} · ` : "";
    element("small", state + data.prompt[i], row).className = "note";
    if (data.regime) row.style.borderLeftColor = data.colors[data.regime[i]];
    row.dataset.index = i;
    row.onclick = () => select(i);
  }
  $("more").hidden = shown + PAGE >= matches.length;
}

function update() {
  const query = $("search").value.toLowerCase();
  matches = all.filter((i) => haystack[i].includes(query) && filters.every((keeps) => keeps(i)));
  matches.sort(orders[$("sort").value]);
  $("count").textContent = `${matches.length} of ${all.length} prompts`;
  $("rows").replaceChildren();
  addRows();
  $("detail").hidden = !matches.length;
  if (matches.length) select(matches[0]);
}

function draw(id, traces, title) {
  $(id).hidden = !traces.length;
  const layout = {
    height: 235, margin: { l: 58, r: 10, t: 12, b: 38 }, barmode: "relative", hovermode: "x unified", showlegend: true,
    xaxis: { title: { text: "Layer" }, zeroline: false }, yaxis: { title: { text: title } }, font: { size: 11 },
  };
  if (traces.length) Plotly.react($(id), traces, layout, { displayModeBar: false, responsive: true });
}

function showText(i) {
  const pieces = data.effects?.[i] ?? [[textOf(i)]];
  const spans = pieces.filter((piece) => piece.length > 1);
  const largest = Math.max(...spans.map((piece) => Math.abs(piece[2])), 1e-9);
  $("text").replaceChildren();
  for (const [text, name, effect] of pieces) {
    const span = element("span", text, $("text"));
    if (name === undefined) continue;
    span.style.background = `rgba(${effect > 0 ? "0,114,178" : "213,94,0"},${(0.5 * Math.abs(effect)) / largest})`;
    span.title = `${name}: ${signed(effect)}`;
  }
  const listed = spans.map(([, name, effect]) => `${name} ${signed(effect)}`).join(", ");
  $("effects").textContent = listed && `Span effects (blue helped the answer, red hurt it): ${listed}`;
}

function select(i) {
  for (const row of $("rows").children) row.setAttribute("aria-pressed", Number(row.dataset.index) === i);
  const facts = [["id", data.prompt[i]], ["answer", data.answer?.[i]], ["prediction", data.prediction?.[i]]];
  if (data.regime) facts.push(["regime", words(data.regime[i])], ["commits at layer", data.commitment_layer[i] ?? "none"]);
  facts.push(...data.fields.map(([name, values]) => [name, values[i]]));
  $("facts").textContent = facts.filter(([, value]) => (value ?? "") !== "").map((fact) => fact.join(": ")).join(" · ");
  showText(i);
  const scores = (data.scores?.[i] ?? []).map(([option, y], place) => {
    const isAnswer = option === data.answer[i];
    const line = { color: data.cycle[place % data.cycle.length], width: isAnswer ? 3.5 : 1.5 };
    return { y, line, mode: "lines", name: plain(option) + (isAnswer ? " (answer)" : "") };
  });
  draw("scores", scores, "Score − mean (logits)");
  const terms = (data.components ?? []).map((name, c) => (
    { y: data.terms[i][c], type: "bar", name: words(name), marker: { color: data.colors[name] } }
  ));
  if (data.margin) terms.push({ y: data.margin[i], mode: "lines+markers", name: "margin", line: { color: "#222" } });
  draw("terms", terms, "Logits");
}

$("controls").oninput = update;
$("controls").onsubmit = (event) => event.preventDefault();
$("more").onclick = addRows;
update();
document.body.dataset.ready = "true";
