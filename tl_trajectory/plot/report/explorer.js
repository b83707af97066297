// The explorer of a run's prompts. Users' text reaches Plotly only through plain().
"use strict";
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
let matches = all;
let selected;

const orders = { "as given": (a, b) => a - b };
if (data.regime) {
  orders["most fragile first"] = (a, b) =>
    data.tail_flips[b] - data.tail_flips[a] || data.tail_boundary[a] - data.tail_boundary[b];
  orders["most settled first"] = (a, b) => orders["most fragile first"](b, a);
  orders["lowest final margin first"] = (a, b) => data.final[a] - data.final[b];
}
for (const name of Object.keys(orders)) element("option", name, $("sort"));

const hasEffects = all.map((i) => (spansOf(i).length ? "measured" : "not measured"));
const others = data.conditions.slice(1).filter(({ changed }) => changed);
const changeOf = (i) => (others.some(({ changed }) => changed[i]) ? "changed" : others.some(({ changed }) => changed[i] == null) ? "missing" : "same");
const partings = (i) => others.map(({ parts }) => parts[i]).filter((layer) => layer != null);
const fields = [
  ...(others.length ? [["answers", all.map(changeOf)]] : []),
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

function writeAddress(isStep) {
  const entries = [["search", $("search").value || null], ["sort", $("sort").selectedIndex ? $("sort").value : null]];
  entries.push(...filters.map(({ key, get }) => [key, get()]), ["prompt", data.prompt[selected]]);
  remember(entries, isStep || latest() !== "prompt");
}

function isKept(i) {
  const query = $("search").value.toLowerCase().split(/\s+/);
  return query.every((word) => haystack[i].includes(word)) && filters.every(({ keeps }) => keeps(i));
}

// A prompt that is asked for is shown, even if the filters must give way.
function showState() {
  const setFilters = (wishes) => {
    $("search").value = wishes.get("search") ?? "";
    for (const { key, set } of filters) set(wishes.get(key));
  };
  const wanted = data.prompt.indexOf(state.get("prompt"));
  $("sort").selectedIndex = Math.max(0, Object.keys(orders).indexOf(state.get("sort")));
  setFilters(state);
  if (wanted >= 0 && !isKept(wanted)) setFilters(new Map());
  update(wanted);
  if (state.has("prompt") && wanted < 0) {
    $("missing").textContent = `The prompt “${state.get("prompt")}” is not on this page.`;
    $("missing").hidden = false;
    $("detail").hidden = true;
    $("rows").firstChild?.setAttribute("aria-pressed", false);
  }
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
    const notes = data.regime ? [words(data.regime[i]), `margin ${signed(data.final[i])}`] : [];
    if (data.step) notes.unshift(`after ${data.step[i]} sentence(s): ${data.prediction[i]}`);
    if (partings(i).length) notes.unshift(`parts at layer ${Math.min(...partings(i))}`);
    if (changeOf(i) === "changed") notes.unshift(`changed: ${data.conditions.map(({ prediction }) => prediction?.[i] ?? "–").join(" → ")}`);
    if (hasEffects[i] === "measured") notes.push("span effects");
    element("small", [...notes, data.prompt[i]].join(" · "), row, "note");
    if (data.regime) row.style.borderLeftColor = data.colors[data.regime[i]];
    row.dataset.index = i;
    row.tabIndex = -1;
    row.onclick = () => {
      select(i);
      writeAddress(true);
    };
  }
  $("more").hidden = shown + PAGE >= matches.length;
}

function update(wanted) {
  matches = all.filter(isKept);
  matches.sort(orders[$("sort").value]);
  $("count").textContent = `${matches.length} of ${all.length} ${data.rows}`;
  $("rows").replaceChildren();
  $("list").scrollTop = 0;
  addRows();
  select(matches.includes(wanted) ? wanted : matches[0]);
}

// All charts have the same margins and range, so that a layer is at one place in each. They leave swipes to the page.
function draw(id, traces, yaxis, isRelative, marked = []) {
  $(id).hidden = !traces.length;
  if (!traces.length) return;
  const entryWidth = 50 + 6.5 * Math.max(...traces.map(({ name }) => name.length)); // Plotly makes all equally wide
  const perLine = Math.max(1, Math.floor(($(id).clientWidth - 60) / entryWidth));
  const top = 14 + 20 * Math.min(8, Math.ceil(traces.length / perLine));
  const layout = {
    height: 205 + top, margin: { l: 52, r: 8, t: top, b: 36, autoexpand: false }, font: { size: 11 },
    barmode: "relative", hovermode: "x unified", dragmode: false, showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: {
      title: { text: isRelative ? "Relative depth (1 = the last layer)" : "Layer" },
      zeroline: false,
      range: isRelative ? [0, 1 + 0.5 / data.layers] : [-0.5, data.layers - 0.5],
      dtick: isRelative ? 0.2 : Math.ceil(data.layers / 12),
      fixedrange: true,
    },
    shapes: marked.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { dash: "dot", width: 1.5 } })),
    annotations: marked.slice(0, 1).map((x) => ({ x, y: 1, yref: "paper", text: "parts", xanchor: "right", showarrow: false })),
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
  const isAlone = data.fed[i] && !spans.length; // span effects are marked in the prompt's own text
  if (isAlone) $("text").textContent = data.fed[i];
  $("fed").textContent = isAlone ? "" : data.fed[i];
  $("fed").hidden = !$("fed").textContent;
  $("fed-note").hidden = !data.fed[i];
  $("opening").hidden = isAlone || !data.pieces[i][0].length;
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
  const isRelative = data.conditions.some(({ layers }) => layers !== data.layers);
  const along = (layers, first) => (isRelative ? { x0: (first + 1) / layers, dx: 1 / layers } : { x0: first });
  const opacity = data.conditions.length ? 0.35 : 1; // the conditions' lines have the same colours
  const traces = (data.components ?? []).map((name, component) => ({
    y: data.terms[i][component], ...along(data.layers, 1), type: "bar", name: words(name), opacity, marker: { color: data.colors[name] },
  }));
  const alone = [{ name: "margin", color: "#222", margin: data.margin, layers: data.layers }];
  for (const { name, color, margin, layers } of !data.margin ? [] : data.conditions.length ? data.conditions : alone) {
    traces.push({ y: margin[i] ?? [], ...along(layers, 0), mode: "lines+markers", name: plain(shortened(name, 22)), line: { color } });
  }
  draw("terms", traces, { title: "Margin, and its changes" }, isRelative, isRelative ? [] : partings(i));
}

function showChain(i) {
  const cuts = data.step ? all.filter((other) => data.parent[other] === data.parent[i]) : [];
  const map = {
    type: "heatmap", z: cuts.map((cut) => data.margin[cut]), y: cuts.map((cut) => Number(data.step[cut])), zmid: 0,
    colorscale: [[0, "#b2182b"], [0.5, "#ffffff"], [1, "#2166ac"]], showscale: false, showlegend: true,
    name: "margin by sentences read: blue is above 0",
    text: cuts.map((cut) => data.margin[cut].map(() => plain(shortened(data.sentence[cut], 60)))),
    hovertemplate: "%{z}<br>%{text}<extra></extra>",
  };
  draw("chain", cuts.length ? [map] : [], {
    title: "", autorange: "reversed", tickvals: map.y,
    ticktext: cuts.map((cut) => `${data.step[cut]}: ${plain(shortened(data.prediction[cut], 4))}`),
  });
}

// The scale is fixed, so that a chain in which nothing matters stays pale.
function showSentences(i) {
  $("sentences").replaceChildren();
  if (!data.sentence_effect) return;
  const note = "How each sentence changes the probability that the reasoning ends in the answer (blue raises it, red lowers it). Only a bold one is decisive.";
  element("small", note, $("sentences"), "note");
  for (const cut of all.filter((other) => data.parent[other] === data.parent[i] && data.sentence[other])) {
    const [effect, low, high] = data.sentence_effect[cut];
    const sentence = element(data.is_decisive[cut] ? "b" : "span", data.sentence[cut], $("sentences"));
    sentence.style.background = `rgba(${effect > 0 ? "0,114,178" : "213,94,0"},${0.6 * Math.abs(effect)})`;
    sentence.title = `${signed(effect)} [${signed(low)}, ${signed(high)}]`;
    element("sup", ` ${signed(effect)} `, $("sentences"), "note");
  }
}

function showConditions(i) {
  $("conditions").replaceChildren();
  for (const { name, prediction, final, changed, parts, text } of data.conditions) {
    const line = element("p", "", $("conditions"));
    element("b", `${name}: `, line);
    const facts = text[i] == null ? ["has no such prompt"] : [prediction && `predicts ${prediction[i]}`, final[i] != null && `margin ${signed(final[i])}`];
    if (changed?.[i]) facts.push(parts[i] == null ? "changed" : `changed, and parts from ${data.conditions[0].name} at layer ${parts[i]}`);
    line.append(facts.filter(Boolean).join(" · "));
    if (!text[i]) continue;
    const read = element("details", "", $("conditions"));
    element("summary", `What the model read under ${name}`, read, "note");
    element("pre", text[i], read);
  }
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
  $("missing").hidden = true;
  $("detail").hidden = i === undefined;
  if (i === undefined) return;
  const place = matches.indexOf(i);
  while ($("rows").children.length <= place) addRows();
  for (const row of $("rows").children) {
    row.setAttribute("aria-pressed", Number(row.dataset.index) === i);
    row.tabIndex = Number(row.dataset.index) === i ? 0 : -1;
  }
  const { offsetTop, offsetHeight } = $("rows").children[place];
  const list = $("list");
  list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
  const facts = [["id", data.prompt[i]], ["answer", data.answer?.[i]], ["prediction", data.prediction?.[i]]];
  if (data.regime) facts.push(["regime", words(data.regime[i])], ["commits at layer", data.commitment_layer[i] ?? "none"]);
  if (data.step) facts.push(["the chain settles after sentence", data.settles[i]]);
  facts.push(...data.fields.map(([name, values]) => [name, values[i]]));
  $("facts").textContent = facts.filter(([, value]) => (value ?? "") !== "").map((fact) => fact.join(": ")).join(" · ");
  for (const show of [showText, showSentences, showConditions, showScores, showTerms, showChain, showTopTokens]) show(i);
}

function onKey(event) {
  const isInTheSearch = event.target === $("search");
  const place = matches.indexOf(selected);
  const moves = { ArrowDown: place + 1, ArrowUp: place - 1 };
  if (!isInTheSearch) Object.assign(moves, { PageDown: place + 10, PageUp: place - 10, Home: 0, End: matches.length });
  if (!(event.key in moves) || !matches.length || !(isInTheSearch || event.target.closest("#list"))) return;
  event.preventDefault();
  const next = Math.max(0, Math.min(moves[event.key], matches.length - 1));
  select(matches[next]);
  writeAddress();
  $("rows").children[next].focus({ preventScroll: true });
  $("rows").children[next].scrollIntoView({ block: "nearest" });
}

$("controls").oninput = (event) => {
  update(event.target === $("search") ? selected : undefined);
  writeAddress();
};
$("controls").onsubmit = (event) => event.preventDefault();
$("more").onclick = addRows;
document.onkeydown = onKey;
followers.push(showState);
landings.set("prompt", () => land($($("missing").hidden ? "explorer" : "missing"), $("rows").querySelector("[aria-pressed=true]") ?? $("search")));
