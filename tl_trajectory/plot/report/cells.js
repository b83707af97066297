// The choosers: from a cell of a map, an edit, or an edge of a circuit, to the prompts that drive it.
"use strict";
const colorOf = (cells, i) => cells.colors[cells.leans[i] >= 0 ? 0 : 1];

// Each drawing returns an element for each cell. Layers run upward, as in the figures.
function drawGrid(cells, parent) {
  const [[rowDim, rows, rowOf], [columnDim, columns, columnOf]] = cells.grid;
  const table = element("table", "", parent, "grid");
  const boxes = [];
  for (let row = rows.length - 1; row >= 0; row--) {
    const line = element("tr", "", table);
    element("th", rows[row], line);
    boxes[row] = columns.map(() => element("td", "", line));
  }
  const foot = element("tr", "", table);
  for (const label of ["", ...columns]) element("th", label, foot);
  element("caption", `Rows: ${rowDim}. Columns: ${columnDim}. A dot marks what chance or rounding could explain.`, table);
  return cells.names.map((_, i) => {
    const box = boxes[rowOf[i]][columnOf[i]];
    box.style.background = colorOf(cells, i) + Math.round(255 * Math.abs(cells.leans[i])).toString(16).padStart(2, "0");
    if (cells.doubtful[i]) box.textContent = "·";
    box.title = cells.names[i];
    return box;
  });
}

function drawGraph(cells, parent) {
  const shape = (tag, attributes, into) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    into.append(made);
    return made;
  };
  const { nodes, routes, width, height } = cells.graph;
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, width, height }, parent);
  const paths = [];
  for (let i = routes.length - 1; i >= 0; i--) {
    const look = { stroke: colorOf(cells, i), "stroke-width": 1 + 6 * Math.sqrt(Math.abs(cells.leans[i])) };
    paths[i] = shape("path", { d: `M${routes[i].join(" ")}`, opacity: cells.doubtful[i] ? 0.25 : 0.75, ...look }, svg);
    shape("title", {}, paths[i]).textContent = cells.names[i];
  }
  for (const [node, [x, y]] of Object.entries(nodes)) {
    shape("rect", { x: x - 22, y: y - 9, width: 44, height: 18, rx: 4 }, svg);
    shape("text", { x, y: y + 4 }, svg).textContent = node.replace("head ", "");
  }
  return paths;
}

function showDrivers(cells, i, parent, open) {
  element("p", cells.agreements[i], parent, "note");
  const table = element("table", "", parent, "numbers drivers");
  cells.drivers[i].forEach((prompt, place) => {
    const row = element("tr", "", table);
    element("td", precise(cells.values[i][place]), row);
    const about = element("td", "", row);
    element("div", cells.texts[prompt], about, "read");
    const id = cells.ids[prompt];
    if (landings.has("prompt") && data.prompt.includes(id)) element("button", id, about, "note").onclick = () => open(id);
    else element("small", id, about, "note");
  });
}

function showCompletions({ places, doses, costs, examples, texts }, i, parent) {
  const [layer, chosen] = places.map((indices) => indices[i]);
  const table = element("table", "", parent, "numbers completions");
  const header = element("tr", "", table);
  for (const title of ["Dose", "Cost", ...examples]) element("th", title, header);
  doses.forEach((dose, place) => {
    const row = element("tr", "", table, place === chosen ? "chosen" : "");
    for (const text of [dose, signed(costs[layer][place]), ...texts[layer][place]]) element("td", text, row);
  });
}

function makeChooser(cells, box, key) {
  const picker = element("div", "", box);
  const menu = element("select", "", element("label", `Choose (${cells.extent}) `, picker));
  for (const name of cells.names) element("option", name, menu);
  const drawing = element("div", "", picker, "wide");
  const marks = (cells.grid ? drawGrid : cells.graph ? drawGraph : () => [])(cells, drawing);
  const detail = element("div", "", box);
  box.classList.toggle("stacked", !cells.grid || Boolean(cells.steering));

  function show() {
    const i = state.has(key) ? cells.keys.indexOf(state.get(key)) : cells.first;
    menu.selectedIndex = i;
    marks.forEach((mark, other) => mark.classList.toggle("chosen", other === i));
    detail.replaceChildren();
    if (i < 0) return element("p", `“${state.get(key)}” is not on this page.`, detail, "warning");
    if (marks[i]) reveal(marks[i]);
    cells.findings[i].forEach((text, place) => element("p", text, detail, place ? "" : "value"));
    if (cells.steering) showCompletions(cells.steering, i, detail);
    showDrivers(cells, i, detail, (prompt) => {
      remember([[key, cells.keys[i]]], latest() !== key); // so that Back returns here
      go("prompt", prompt);
    });
  }
  // Of a drawing that is wider than the screen, show the end of the chosen mark.
  function reveal(mark) {
    const [own, frame] = [mark, drawing].map((part) => part.getBoundingClientRect());
    if (own.left < frame.left || own.right > frame.right) drawing.scrollLeft += own.right - frame.right + 34;
  }
  function pick(i) {
    remember([[key, cells.keys[i]]], true);
    show();
  }
  marks.forEach((mark, i) => {
    mark.dataset.cell = cells.keys[i];
    mark.onclick = () => pick(i);
  });
  menu.onchange = () => pick(menu.selectedIndex);
  followers.push(show);
  landings.set(key, () => land(box, menu));
}

JSON.parse($("cell-data").textContent).forEach((cells, place) => {
  makeChooser(cells, document.querySelectorAll(".chooser")[place], place ? `cell${place + 1}` : "cell");
});
