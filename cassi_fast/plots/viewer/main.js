// The state of the page, how it is drawn, and what changes it.

const MARK_COLOURS = "#ff5c5c #ff9f40 #f0e442 #4fd66b #45dede #5c9dff #b88aff #ff8ad0 #b0b0b0 #c9a583".split(" ");
const CLICK_SLACK = 4; // screen pixels that a click may move

const byId = (id) => document.getElementById(id);
const cubes = description.cubes.map((cube) => new Cube(cube));
const panels = panelsOf(cubes);
const chart = new Chart(byId("chart"));
const state = {
  band: Math.floor(BANDS / 2),
  inColour: BANDS > 1,
  gain: 1,
  selecting: false,
  normalise: false,
  marks: [],
  stressed: null,
  pointer: null, // the area under the pointer or being dragged out, and its panel
};

const areaOf = (one, other = one) => {
  const [rows, columns] = ["row", "column"].map((axis) => [Math.floor(one[axis]), Math.floor(other[axis])]);
  return {
    top: Math.min(...rows),
    left: Math.min(...columns),
    bottom: Math.max(...rows) + 1,
    right: Math.max(...columns) + 1,
  };
};
const inScene = ({ row, column }) => ({ row: clamp(row, 0, HEIGHT - 1), column: clamp(column, 0, WIDTH - 1) });
const measured = (area) => ({ area, spectra: cubes.map((cube) => cube.spectrum(area)) });

function drawControls() {
  const pressed = { colour: state.inColour, single: !state.inColour, pan: !state.selecting, select: state.selecting };
  for (const [id, value] of Object.entries(pressed)) byId(id).setAttribute("aria-pressed", value);
  for (const id of ["export", "copy", "clear"]) byId(id).disabled = !state.marks.length;
  byId("band").value = ASCENDING.indexOf(state.band);
  byId("band-name").textContent = bandName(state.band);
}

function drawList() {
  const compared = cubes.slice(0, -1);
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const angles = compared.map(({ name }) =>
    element("span", { title: `The spectral angle between ${name} and ${cubes.at(-1).name}` }, "angle"),
  );
  const head = row("th", ["", "row, column", bandName(state.band), ...angles, ""]);
  const rows = state.marks.map((mark) => {
    const { number, colour, area, spectra } = mark;
    const remove = element("button", { textContent: "×", ariaLabel: `Remove ${number}`, title: "Remove" });
    remove.onclick = () => change({ marks: state.marks.filter((other) => other !== mark), stressed: null });
    const degrees = compared.map((_, index) => spectralAngle(spectra[index].mean, spectra.at(-1).mean));
    const made = row("td", [
      element("b", { style: `--colour: ${colour}` }, number),
      placeOf(area),
      rounded(spectra[0].mean[state.band]),
      ...degrees.map((angle) => (Number.isNaN(angle) ? "" : `${angle.toFixed(1)}°`)),
      remove,
    ]);
    made.onpointerenter = () => change({ stressed: mark });
    made.onpointerleave = () => change({ stressed: null });
    return made;
  });
  document.querySelector("thead").replaceChildren(rows.length ? head : "");
  const body = document.querySelector("tbody");
  const grew = rows.length === body.children.length + 1;
  body.replaceChildren(...rows);
  if (grew) byId("list").scrollTop = byId("list").scrollHeight;
}

function drawPointer() {
  const { area, panel: under } = state.pointer ?? {};
  for (const panel of panels) panel.point(area && panel.showsScene === under.showsScene ? area : null);
  const [rows, columns] = area ? placeOf(area).split(", ") : [];
  byId("place").textContent = area ? `Row ${rows}, column ${columns}` : "Spectra";
  const live = area && under.showsScene && isPoint(area) ? [{ ...measured(area), colour: "white" }] : [];
  chart.draw([...state.marks, ...live], state);
}

/** What depends on which parts of the state. Each is drawn at most once for a frame of the screen. */
const DRAWINGS = [
  [["picture", "gain"], () => panels.forEach((panel) => panel.paint(state.inColour ? null : state.band, state.gain))],
  [["view", "marks"], () => panels.forEach((panel) => panel.place(state.marks))],
  [["band", "inColour", "selecting", "marks"], drawControls],
  [["band", "marks"], drawList],
];
const stale = new Set();

function change(changes, ...also) {
  if (!stale.size) requestAnimationFrame(draw);
  const shown = () => (state.inColour ? null : state.band);
  const before = shown();
  Object.assign(state, changes);
  for (const part of [...Object.keys(changes), ...also, ...(shown() === before ? [] : ["picture"])]) stale.add(part);
}

function draw() {
  for (const [parts, drawing] of DRAWINGS) if (parts.some((part) => stale.has(part))) drawing();
  drawPointer();
  stale.clear();
}

/** Of the colours that are least used, the one most like the spectrum's own. */
function colourFor(spectrum) {
  const linear = description.weights.map((row) => row.reduce((sum, weight, band) => sum + weight * spectrum[band], 0));
  const own = linear.map((value) => encoded(Math.max(value, 0) / (Math.max(...linear) || 1)));
  const cost = (colour) => {
    const channels = colour.match(/\w\w/g).map((digits) => parseInt(digits, 16));
    return 180 * state.marks.filter((mark) => mark.colour === colour).length + (spectralAngle(own, channels) || 0);
  };
  return MARK_COLOURS.reduce((one, other) => (cost(other) < cost(one) ? other : one));
}

function pin(area) {
  if (state.marks.some((mark) => placeOf(mark.area) === placeOf(area))) return;
  const number = (state.marks.at(-1)?.number ?? 0) + 1;
  const mark = measured(area);
  change({ marks: [...state.marks, { ...mark, number, colour: colourFor(mark.spectra.at(-1).mean) }] });
}

function move(panel, ...how) {
  panel.move(...how);
  change({}, "view");
}

function showBand(place) {
  change({ band: ASCENDING[clamp(place, 0, BANDS - 1)], inColour: false });
}

/** One pointer pins, pans or marks a region, and two pinch. */
function followPointers(panel) {
  const { stage } = panel;
  const down = new Map();
  let drag = null;
  const hover = (event) => {
    const place = panel.locate(event);
    change({ pointer: panel.contains(place) ? { panel, area: areaOf(place) } : null });
  };
  const between = (one, other) => Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY);
  const dragged = (event) => areaOf(drag.corner, inScene(panel.locate(event)));

  stage.onpointerdown = (event) => {
    if (event.button > 1) return;
    stage.setPointerCapture(event.pointerId);
    down.set(event.pointerId, event);
    const selects = panel.showsScene && event.button === 0 && (state.selecting || event.shiftKey);
    const moved = down.size > 1 || event.button === 1;
    drag = { start: event, corner: inScene(panel.locate(event)), selects: selects && !moved, moved };
    hover(event);
  };
  stage.onpointermove = (event) => {
    const last = down.get(event.pointerId);
    if (!last) return hover(event);
    if (!(drag.moved ||= between(event, drag.start) > CLICK_SLACK)) return;
    down.set(event.pointerId, event);
    if (drag.selects) return change({ pointer: { panel, area: dragged(event) } });
    const [right, lower] = [event.clientX - last.clientX, event.clientY - last.clientY];
    const other = [...down.values()].find((pointer) => pointer !== event);
    stage.classList.add("panning");
    if (other) move(panel, 0, 0, between(event, other) / between(last, other) || 1, panel.locate(other));
    else move(panel, right, lower);
  };
  stage.onpointerup = stage.onpointercancel = (event) => {
    if (!down.delete(event.pointerId)) return;
    stage.classList.remove("panning");
    const place = panel.locate(drag.start);
    if (event.type === "pointerup" && panel.showsScene) {
      if (drag.moved && drag.selects) pin(dragged(event));
      else if (!drag.moved && panel.contains(place)) pin(areaOf(place));
    }
    hover(event);
  };
  stage.onpointerleave = () => change({ pointer: null });
  const zoom = (event) => {
    const distance = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1); // a pinch comes with Ctrl
    if (distance > 0 && camera.zoom === 1 && !event.ctrlKey) return; // so that a notebook can be scrolled past it
    event.preventDefault();
    move(panel, 0, 0, 2 ** (-clamp(distance, -300, 300) / 300), panel.locate(event));
  };
  stage.addEventListener("wheel", zoom, { passive: false });
}

function stepPointer(down, right, event) {
  const { area, panel } = state.pointer ?? {};
  const [row, column] = panel?.showsScene ? [area.top, area.left] : [camera.y * HEIGHT, camera.x * WIDTH];
  const stride = event.shiftKey ? 10 : 1;
  change({
    pointer: { panel: panels[0], area: areaOf(inScene({ row: row + stride * down, column: column + stride * right })) },
  });
}

const zoomBy = (factor) => () => move(panels[0], 0, 0, factor);
const KEYS = {
  ArrowUp: (event) => stepPointer(-1, 0, event),
  ArrowDown: (event) => stepPointer(1, 0, event),
  ArrowLeft: (event) => stepPointer(0, -1, event),
  ArrowRight: (event) => stepPointer(0, 1, event),
  Enter: () => state.pointer?.panel.showsScene && pin(state.pointer.area),
  "[": () => showBand(ASCENDING.indexOf(state.band) - 1),
  "]": () => showBand(ASCENDING.indexOf(state.band) + 1),
  c: () => change({ inColour: !state.inColour }),
  "+": zoomBy(2),
  "=": zoomBy(2),
  "-": zoomBy(0.5),
  0: zoomBy(0),
};

onkeydown = (event) => {
  const belongsToControl = event.key.length > 1 && event.target.matches(event.key === "Enter" ? "button" : "input");
  if (!KEYS[event.key] || belongsToControl || event.metaKey || event.ctrlKey !== event.altKey) return; // both are AltGr
  event.preventDefault();
  KEYS[event.key](event);
};

const CLICKS = {
  colour: () => change({ inColour: true }),
  single: () => change({ inColour: false }),
  pan: () => change({ selecting: false }),
  select: () => change({ selecting: true }),
  "zoom-in": zoomBy(2),
  "zoom-out": zoomBy(0.5),
  fit: zoomBy(0),
  normalise: (event) => change({ normalise: event.target.checked }),
  clear: () => change({ marks: [] }),
  // Some notebooks allow no downloads, and none but this way to the clipboard.
  copy: () => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", spectraTable(state.marks, cubes, "\t"));
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  },
  export: () => {
    const file = new Blob(["\ufeff", spectraTable(state.marks, cubes, ",")], { type: "text/csv" });
    element("a", { href: URL.createObjectURL(file), download: `${cubes[0].name} spectra.csv` }).click();
  },
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).onclick = action;
byId("band").max = BANDS - 1;
byId("band").oninput = (event) => showBand(event.target.valueAsNumber);
byId("brightness").oninput = (event) => change({ gain: 2 ** event.target.valueAsNumber });
chart.svg.onpointerdown = chart.svg.onpointermove = (event) => {
  if (event.buttons === 1) change({ band: chart.bandAt(event), inColour: false });
};
panels.forEach(followPointers);

document.title = cubes[0].name;
byId("size").textContent = `${HEIGHT} × ${WIDTH} pixels, ${BANDS} band${BANDS > 1 ? "s" : ""}.`;
byId("panels").append(...panels.map(({ figure }) => figure));
for (const [index, { name }] of cubes.length > 1 ? cubes.entries() : []) {
  const sample = shape("path", { d: "M0,4H28", "stroke-dasharray": dashesOf(index, cubes.length) });
  byId("legend").append(element("span", {}, shape("svg", {}, sample), " ", name));
}

function layOut() {
  arrange(byId("panels"), panels);
  chart.measure();
  change({}, "view");
}

layOut();
change({}, "picture", "band");
for (const [row, column] of description.points) pin(areaOf({ row, column }));
const resizes = new ResizeObserver(layOut);
for (const watched of [byId("panels"), chart.svg]) resizes.observe(watched);
