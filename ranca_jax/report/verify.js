// Points are [z, y, x] in the image's voxels. `cursor` is [z, y, x] in the current crop's voxels.
const getElement = (id) => document.getElementById(id);
const { storageKey, blind, boxes, minCheckedCount } = JSON.parse(getElement("data").textContent);
const AXES = [0, 1, 2];
// The [row, column, normal] axes of each view.
const VIEW_AXES = { xy: [1, 2, 0], yz: [1, 0, 2], xz: [0, 2, 1] };
const HIT_RADIUS_PX = 11;
const KEYBOARD_HIT_RADIUS_DIAMETERS = 0.3; // the crosshair moves in steps, so it cannot be as precise
const WHEEL_NOTCH_PX = 100;
const PIXELS_PER_DELTA_MODE = [1, WHEEL_NOTCH_PX / 3, WHEEL_NOTCH_PX]; // pixels, lines, pages
const STORAGE_KEY = `ranca-verify-${storageKey}`;

// `state` is saved in localStorage, so its keys must not change. `marks` maps the id of each
// edited box to { points, checked }.
let state = { index: 0, blind, marks: {} };
let box, voxels, labels, cursor, scales;
let isCrosshairVisible = false;
const undoStack = [];

const showMessage = (text) => { getElement("message").textContent = text; };
const is3d = () => box.shape[0] > 1;
const isInBox = (point) =>
  AXES.every((axis) => Math.floor(point[axis] + 0.5) >= box.start[axis] && Math.floor(point[axis] + 0.5) < box.stop[axis]);
const toCropCoordinates = (point) => AXES.map((axis) => (point[axis] - box.origin[axis] + 0.5) / box.steps[axis] - 0.5);
const toImageCoordinates = (point) => AXES.map((axis) => (point[axis] + 0.5) * box.steps[axis] - 0.5 + box.origin[axis]);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const isChecked = ({ id }) => state.marks[id]?.checked ?? false;
const getCurrentPoints = () => state.marks[box.id]?.points ?? (state.blind ? [] : box.centres.filter(isInBox));
const getOutsidePoints = () => (state.blind ? [] : box.centres.filter((centre) => !isInBox(centre)));
const getBoxCentre = () => toCropCoordinates(AXES.map((axis) => (box.start[axis] + box.stop[axis] - 1) / 2));

function accessStorage(operation) {
  try {
    operation();
  } catch {
    showMessage("This browser will lose your work if the page is closed or reloaded. Save points.csv before you leave.");
  }
}

function loadState() {
  accessStorage(() => { state = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? state; });
}

function saveState() {
  accessStorage(() => localStorage.setItem(STORAGE_KEY, JSON.stringify(state)));
}

function setPoints(points, checked = isChecked(box)) {
  undoStack.push({ index: state.index, previousMarks: state.marks[box.id] });
  state.marks[box.id] = { points, checked };
  saveState();
}

function undoEdit() {
  const edit = undoStack.pop();
  if (!edit) return showMessage("There is nothing to undo.");
  state.marks[boxes[edit.index].id] = edit.previousMarks;
  saveState();
  if (edit.index !== state.index) return loadBox(edit.index);
}

function resetState() {
  if (!window.confirm("Discard your work on all boxes of this page? Saved files are not changed.")) return;
  state = { index: 0, blind, marks: {} };
  undoStack.length = 0;
  return loadBox(0);
}

// Decode base64-encoded gzip data to an ArrayBuffer.
async function decodeBuffer(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).arrayBuffer();
}

async function loadBox(index) {
  const nextBox = boxes[clamp(index, 0, boxes.length - 1)];
  const [voxelBuffer, labelBuffer] = await Promise.all([nextBox.voxels, nextBox.labels].map(decodeBuffer));
  box = nextBox;
  voxels = new Uint8Array(voxelBuffer);
  labels = new Uint16Array(labelBuffer);
  state.index = boxes.indexOf(box);
  cursor = getBoxCentre().map(Math.round);
  saveState();
}

function updateSidebar() {
  const pointCount = getCurrentPoints().length;
  getElement("title").textContent = `Box ${box.id} of ${boxes.length}${isChecked(box) ? ", checked" : ""}`;
  getElement("image-name").textContent = box.imageName;
  getElement("marked-count").textContent = `${pointCount} ${pointCount === 1 ? "nucleus" : "nuclei"}`;
  getElement("progress").textContent = `${boxes.filter(isChecked).length} checked`;
  getElement("blind").checked = state.blind;
  Object.assign(getElement("plane"), { min: 0, max: box.shape[0] - 1, value: cursor[0] });
  boxes.forEach((listedBox, index) => {
    const status = isChecked(listedBox) ? "checked" : state.marks[listedBox.id] ? "edited" : "";
    getElement("overview").children[index].className = status + (listedBox === box ? " current" : "");
  });
  for (const element of document.querySelectorAll(".volume-only, #xz, #yz")) element.hidden = !is3d();
}

function drawPage() {
  for (const [viewName, viewAxes] of Object.entries(VIEW_AXES).slice(0, is3d() ? 3 : 1)) {
    scales = computeScales(viewName);
    const canvas = getElement(viewName);
    const context = canvas.getContext("2d");
    [canvas.height, canvas.width] = viewAxes.slice(0, 2).map((axis) => Math.round(box.shape[axis] * scales[axis]));
    drawVoxels(context, viewAxes);
    drawFrame(context, viewAxes);
    drawCrosshair(context, viewName, viewAxes);
    drawPoints(context, viewAxes);
  }
  updateSidebar();
  centreFrame();
}

function moveCursor(axis, coordinate) {
  cursor[axis] = clamp(axis ? coordinate : Math.round(coordinate), 0, box.shape[axis] - 1);
}

function moveCursorToMouse(event, viewName) {
  const [rowAxis, columnAxis] = VIEW_AXES[viewName];
  scales = computeScales(viewName);
  moveCursor(rowAxis, event.offsetY / scales[rowAxis] - 0.5);
  moveCursor(columnAxis, event.offsetX / scales[columnAxis] - 0.5);
}

// Move the cursor by one sixth of a nucleus along `axis`; `direction` is 1 or -1.
function stepCursor(axis, direction) {
  isCrosshairVisible = true;
  moveCursor(axis, cursor[axis] + (direction * box.nucleusExtent[axis]) / box.steps[axis] / 6);
}

// Return the nearest dot within the hit radius of the cursor, preferring those in the current
// plane. A dot more than half a nucleus away along z belongs to another nucleus, and is ignored.
function findPointAtCursor(hitRadiusDiameters) {
  scales = computeScales("xy");
  const [y, x] = [1, 2].map((axis) => (cursor[axis] + 0.5) * scales[axis]);
  const [depth, , width] = AXES.map((axis) => box.nucleusExtent[axis] / box.steps[axis]);
  const hitRadius = Math.max(HIT_RADIUS_PX, hitRadiusDiameters * width * scales[2]);
  const hits = [...getCurrentPoints(), ...getOutsidePoints()].flatMap((point) => {
    const projection = projectPoint(point, VIEW_AXES.xy);
    if (!projection) return [];
    const distance = Math.hypot(projection.x - x, projection.y - y);
    const isInPlane = projection.planeDistance <= 0.5;
    const isSameNucleus = isInPlane || projection.planeDistance < depth / 2;
    return distance <= hitRadius && isSameNucleus ? [{ point, distance, isInPlane }] : [];
  });
  return hits.sort((first, second) => second.isInPlane - first.isInPlane || first.distance - second.distance)[0];
}

function addPointAtCursor() {
  const point = toImageCoordinates(cursor).map((coordinate) => Math.round(100 * coordinate) / 100);
  if (isInBox(point)) setPoints([...getCurrentPoints(), point]);
  else showMessage("That point is outside the green frame, so no dot was added.");
}

// Remove the dot under the cursor or, if there is none or `alwaysAdd` is true, add one.
function togglePointAtCursor(alwaysAdd, hitRadiusDiameters = 0) {
  const hit = !alwaysAdd && findPointAtCursor(hitRadiusDiameters);
  if (!hit) return addPointAtCursor();
  if (!isInBox(hit.point)) {
    showMessage("A grey dot is a nucleus whose centre is outside the box, so it is not counted. Hold Shift to add a dot here anyway.");
  } else if (hit.isInPlane) {
    setPoints(getCurrentPoints().filter((point) => point !== hit.point));
  } else {
    moveCursor(0, toCropCoordinates(hit.point)[0]);
    showMessage("That nucleus already has a dot, in the plane that is now shown. Click it again to remove it.");
  }
}

function confirmBox() {
  setPoints(getCurrentPoints(), true);
  if (boxes.every(isChecked)) showMessage("You have checked every box. Now save points.csv.");
  return loadBox(state.index + 1);
}

function downloadPoints() {
  const checkedBoxes = boxes.filter(isChecked);
  const rows = checkedBoxes.flatMap(({ id }) => {
    const { points } = state.marks[id];
    // A row without coordinates records that the box was checked and is empty.
    return (points.length ? points : [["", "", ""]]).map((point) => [id, ...point].join(","));
  });
  const file = new Blob([["box,z,y,x", ...rows, ""].join("\n")], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "points.csv" }).click();
  const unconfirmedCount = Object.values(state.marks).filter((marks) => marks && !marks.checked).length;
  const warning = ` You have edited ${unconfirmedCount} more, shown in orange. They are not saved until you confirm them.`;
  const missingCount = minCheckedCount - checkedBoxes.length;
  const requirement = ` An estimate needs at least ${minCheckedCount}, so check ${missingCount} more and save again.`;
  showMessage(`Saved ${checkedBoxes.length} checked ${checkedBoxes.length === 1 ? "box" : "boxes"}.${missingCount > 0 ? requirement : ""}${unconfirmedCount ? warning : ""}`);
}

// Run actions in sequence, so that a key pressed while the next box loads applies to that box.
let actionQueue = Promise.resolve();
function enqueueAction(action, { keepMessage = false } = {}) {
  actionQueue = actionQueue
    .then(() => (keepMessage || showMessage(""), action()))
    .then(drawPage)
    .catch((error) => showMessage(`This page could not be drawn. Try a newer browser. (${error})`));
}

// By element id.
const BUTTON_ACTIONS = {
  confirm: confirmBox,
  previous: () => loadBox(state.index - 1),
  next: () => loadBox(state.index + 1),
  undo: undoEdit,
  clear: () => setPoints([]),
  save: downloadPoints,
  reset: resetState,
  blind: () => { state.blind = !state.blind; saveState(); },
};
const KEY_ACTIONS = {
  enter: confirmBox,
  " ": confirmBox,
  arrowleft: BUTTON_ACTIONS.previous,
  arrowright: BUTTON_ACTIONS.next,
  u: undoEdit,
  z: undoEdit,
  c: BUTTON_ACTIONS.clear,
  s: downloadPoints,
  b: BUTTON_ACTIONS.blind,
  arrowup: () => moveCursor(0, cursor[0] - 1),
  arrowdown: () => moveCursor(0, cursor[0] + 1),
  "[": () => getElement("contrast").stepDown(),
  "]": () => getElement("contrast").stepUp(),
  "-": () => getElement("zoom").stepDown(),
  "+": () => getElement("zoom").stepUp(),
  "=": () => getElement("zoom").stepUp(),
  o: () => { getElement("outlines").checked = !getElement("outlines").checked; },
  x: (event) => togglePointAtCursor(event.shiftKey, KEYBOARD_HIT_RADIUS_DIAMETERS),
};
// The [axis, direction] of each key, when Shift is held.
const CURSOR_STEPS = { arrowup: [1, -1], arrowdown: [1, 1], arrowleft: [2, -1], arrowright: [2, 1] };

// Return whether the focused control handles `key` itself.
function isControlKey(control, key) {
  const isActivation = (key === "enter" || key === " ") && control.matches("button, input");
  return isActivation || (key.startsWith("arrow") && control.matches("[type=range]"));
}

// Return the number of planes to move. A trackpad sends many small events, which are accumulated.
let wheelDistancePx = 0;
function countWheelNotches({ deltaY, deltaMode }) {
  if (deltaY * wheelDistancePx < 0) wheelDistancePx = 0;
  wheelDistancePx += deltaY * PIXELS_PER_DELTA_MODE[deltaMode];
  const notchCount = Math.trunc(wheelDistancePx / WHEEL_NOTCH_PX);
  if (notchCount) wheelDistancePx = 0;
  return notchCount;
}

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.repeat && KEY_ACTIONS[key] === confirmBox) return event.preventDefault();
  const cursorStep = event.shiftKey && CURSOR_STEPS[key];
  const action = cursorStep ? () => stepCursor(...cursorStep) : KEY_ACTIONS[key];
  const isBrowserShortcut = (event.ctrlKey || event.metaKey) && !event.altKey && !"zs".includes(key);
  if (!action || isBrowserShortcut || (!cursorStep && isControlKey(document.activeElement, key))) return;
  event.preventDefault();
  enqueueAction(() => action(event));
});
// A control that was used with the mouse gives up the focus, so that Enter confirms the box again.
addEventListener("click", ({ detail: clickCount }) => clickCount && document.activeElement.blur());
for (const [id, action] of Object.entries(BUTTON_ACTIONS)) {
  getElement(id).addEventListener("click", ({ detail: clickCount }) => {
    if (clickCount < 2 || !["confirm", "save"].includes(id)) enqueueAction(action);
  });
}
for (const id of ["contrast", "zoom", "outlines"]) getElement(id).addEventListener("input", () => enqueueAction(() => {}));
getElement("plane").addEventListener("input", ({ target: { valueAsNumber: z } }) => enqueueAction(() => moveCursor(0, z)));
for (const viewName of Object.keys(VIEW_AXES)) {
  getElement(viewName).addEventListener("click", (event) => event.detail < 2 && enqueueAction(() => {
    moveCursorToMouse(event, viewName);
    if (viewName === "xy") togglePointAtCursor(event.shiftKey);
  }));
  getElement(viewName).addEventListener("wheel", (event) => {
    if (!is3d() || event.ctrlKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) return;
    event.preventDefault();
    const notchCount = countWheelNotches(event);
    if (notchCount) enqueueAction(() => moveCursor(0, cursor[0] + notchCount));
  }, { passive: false });
}
getElement("xy").addEventListener("mousemove", (event) => {
  enqueueAction(() => moveCursorToMouse(event, "xy"), { keepMessage: true });
});
addEventListener("resize", () => enqueueAction(() => {}, { keepMessage: true }));
// Load the edits of another tab of this page, so that this tab does not overwrite them.
addEventListener("storage", () => enqueueAction(() => {
  const { index } = state;
  loadState();
  state.index = index;
}, { keepMessage: true }));
boxes.forEach(({ id }, index) => {
  const button = Object.assign(document.createElement("button"), { title: `Box ${id}`, tabIndex: -1 });
  button.addEventListener("click", () => enqueueAction(() => loadBox(index)));
  getElement("overview").append(button);
});
enqueueAction(() => (loadState(), loadBox(state.index)));
