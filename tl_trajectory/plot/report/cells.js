// The choosers: from a cell of a map, or an edge of a circuit, to the prompts that drive it.
"use strict";
const tint = (x, largest) => `rgba(${x > 0 ? "0,114,178" : "213,94,0"},${Math.abs(x) / largest})`;

// Each drawing returns an element for each cell. Layers run upward, as in the figures.
function drawGrid(cells, parent, largest) {
  const [[rowDim, rows, rowOf], [columnDim, columns, columnOf]] = cells.grid;
  const table = element("table", "", parent);
  table.className = "grid";
  const boxes = [];
  for (let row = rows.length - 1; row >= 0; row--) {
    const line = element("tr", "", table);
    element("th", rows[row], line);
    boxes[row] = columns.map(() => element("td", "", line));
  }
  const foot = element("tr", "", table);
  for (const label of ["", ...columns]) element("th", label, foot);
  element("caption", `Rows: ${rowDim}. Columns: ${columnDim}. A blue cell's edit raises the metric, and a red one's lowers it. A dot marks what chance or rounding could explain.`, table);
  return cells.names.map((_, i) => {
    const box = boxes[rowOf[i]][columnOf[i]];
    box.style.background = tint(cells.estimates[i][0], largest);
    if (cells.doubtful[i]) box.textContent = "·";
    return box;
  });
}

function drawGraph(cells, parent, largest) {
  const shape = (tag, attributes, into) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    into.append(made);
    return made;
  };
  const at = (node) => [30 + 52 * cells.nodes[node][0], 330 - 315 * cells.nodes[node][1]];
  const width = at("logits" in cells.nodes ? "logits" : Object.keys(cells.nodes).sort((a, b) => at(b)[0] - at(a)[0])[0])[0] + 30;
  const svg = shape("svg", { viewBox: `0 0 ${width} 410`, width, height: 410 }, parent);
  const paths = [];
  for (let i = cells.names.length - 1; i >= 0; i--) {
    const [[x0, y0], [x1, y1]] = cells.ends[i].map(at);
    const lane = { "<q>": -7, "<k>": 7 }[cells.names[i].slice(-3)] ?? 0;
    const sag = y0 === y1 && x1 - x0 > 52 ? 95 * (1 - Math.exp((x0 - x1) / 300)) : 3 * lane;
    const shift = cells.estimates[i][0];
    paths[i] = shape("path", {
      d: `M${x0},${y0} C${(x0 + x1) / 2},${y0 + sag} ${(x0 + x1) / 2},${y1 + sag} ${x1},${y1 + lane}`,
      stroke: shift <= 0 ? "#0072b2" : "#d55e00",
      "stroke-width": 2 + 6 * Math.sqrt(Math.abs(shift) / largest),
    }, svg);
    shape("title", {}, paths[i]).textContent = cells.names[i];
  }
  for (const node of Object.keys(cells.nodes)) {
    const [x, y] = at(node);
    shape("rect", { x: x - 23, y: y - 9, width: 46, height: 18, rx: 4 }, svg);
    shape("text", { x, y: y + 4 }, svg).textContent = node;
  }
  element("p", "A blue edge supports the metric, so patching it gives a negative shift. A red one works against it.", parent).className = "note";
  return paths;
}

function showDrivers(cells, i, parent) {
  const [alike, n] = cells.counts[i];
  if (cells.note) element("p", cells.note, parent).className = "note";
  if (!n) return;
  const which = cells.drivers[i].length < n ? "Those that push furthest, and then those at the other end:" : "";
  element("p", `${alike} of ${n} prompts move the same way as the mean. ${which}`, parent).className = "note";
  const table = element("table", "", parent);
  table.className = "numbers drivers";
  cells.drivers[i].forEach((prompt, place) => {
    const row = element("tr", "", table);
    element("td", precise(cells.values[i][place]), row);
    const about = element("td", "", row);
    element("div", cells.texts[prompt], about).className = "read";
    const canOpen = window.explorer?.has(cells.ids[prompt]);
    const id = element(canOpen ? "button" : "small", cells.ids[prompt], about);
    id.className = "note";
    if (canOpen) id.onclick = () => window.explorer.open(cells.ids[prompt]);
  });
}

function showCompletions({ places, doses, costs, examples, texts }, i, parent) {
  const [layer, chosen] = places.map((indices) => indices[i]);
  const table = element("table", "", parent);
  table.className = "numbers completions";
  const header = element("tr", "", table);
  for (const title of ["Dose", "Cost", ...examples]) element("th", title, header);
  doses.forEach((dose, place) => {
    const row = element("tr", "", table);
    row.classList.toggle("chosen", place === chosen);
    for (const text of [dose, signed(costs[layer][place]), ...texts[layer][place]]) element("td", text, row);
  });
}

function makeChooser(cells, box, key) {
  const largest = Math.abs(cells.estimates[0][0]) || 1;
  const picker = element("div", "", box);
  const some = cells.names.length < cells.n_all ? `the largest ${cells.names.length} of ${cells.n_all}` : "largest first";
  const menu = element("select", "", element("label", `Choose (${some}) `, picker));
  for (const name of cells.names) element("option", name, menu);
  const drawing = element("div", "", picker);
  drawing.className = "wide";
  const marks = (cells.grid ? drawGrid : cells.nodes ? drawGraph : () => [])(cells, drawing, largest);
  const detail = element("div", "", box);
  box.classList.toggle("stacked", !cells.grid || Boolean(cells.steering));

  function choose(i) {
    menu.selectedIndex = i;
    marks.forEach((mark, other) => mark.classList.toggle("chosen", other === i));
    detail.replaceChildren();
    if (i < 0) return (element("p", `“${address().get(key)}” is not on this page.`, detail).className = "warning");
    const [mean, low, high] = cells.estimates[i];
    const interval = low == null ? "" : ` [${precise(low)}, ${precise(high)}]`;
    element("p", `${cells.names[i]}: mean shift ${precise(mean)}${interval}`, detail).className = "value";
    if (cells.doubtful[i]) element("p", "Chance or rounding could explain this shift.", detail).className = "note";
    if (cells.steering) showCompletions(cells.steering, i, detail);
    showDrivers(cells, i, detail);
  }
  function pick(i) {
    remember([[key, cells.names[i]]]);
    choose(i);
  }
  function follow() {
    choose(address().has(key) ? cells.names.indexOf(address().get(key)) : 0);
    if (address().has(key) && !(window.explorer && address().has("prompt"))) box.scrollIntoView();
  }
  marks.forEach((mark, i) => {
    mark.dataset.cell = cells.names[i];
    mark.setAttribute("title", cells.names[i]);
    mark.onclick = () => pick(i);
  });
  menu.onchange = () => pick(menu.selectedIndex);
  addEventListener("hashchange", follow);
  follow();
}

JSON.parse($("cell-data").textContent).forEach((cells, place) => {
  makeChooser(cells, document.querySelectorAll(".chooser")[place], place ? `cell${place + 1}` : "cell");
});
document.body.dataset.ready = "true";
