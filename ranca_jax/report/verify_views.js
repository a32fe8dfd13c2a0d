"use strict";
// Draws the current box on the canvases. verify.js owns the state that these functions read.
const PREDICTED_COLOR = "#ffc800";
const ADDED_COLOR = "#4fd2ff";
const FRAME_COLOR = "#3ddc7b";
const OUT_OF_BOX_FRAME_COLOR = "#ff6b6b";
const OUTSIDE_COLOR = "#aaa";
const MAX_NUCLEUS_DIAMETER_PX = 130;

// Return the screen pixels per crop voxel along each axis, so that nuclei look round and all views fit.
function computeScales(viewName) {
  const voxelSizes = AXES.map((axis) => box.steps[axis] / box.nucleusExtent[axis]); // in nucleus diameters
  const [depth, height, width] = AXES.map((axis) => box.shape[axis] * voxelSizes[axis]);
  const container = document.querySelector("main");
  const maxWidth = container.offsetWidth - 24;
  const maxHeight = container.offsetHeight - 24;
  const mainScale = Math.min(((is3d() ? 0.67 : 1) * maxWidth) / width, maxHeight / height, MAX_NUCLEUS_DIAMETER_PX);
  const sideScale = Math.min((maxWidth - mainScale * width) / Math.max(width, depth), maxHeight / (height + depth), mainScale);
  return voxelSizes.map((size) => size * (viewName === "xy" ? mainScale : sideScale) * 2 ** getElement("zoom").value);
}

function drawVoxels(context, [rowAxis, columnAxis, normalAxis]) {
  const rowCount = box.shape[rowAxis];
  const columnCount = box.shape[columnAxis];
  const strides = [box.shape[1] * box.shape[2], box.shape[2], 1];
  const planeOffset = Math.round(cursor[normalAxis]) * strides[normalAxis];
  const getOffset = (row, column) => planeOffset + row * strides[rowAxis] + column * strides[columnAxis];
  const planeCanvas = new OffscreenCanvas(columnCount, rowCount);
  const imageData = new ImageData(columnCount, rowCount);
  const gain = 2 ** getElement("contrast").value / box.whiteLevel;
  const outlines = new Path2D();
  const voxelHeight = scales[rowAxis];
  const voxelWidth = scales[columnAxis];
  for (let row = 0; row < rowCount; row++) {
    for (let column = 0; column < columnCount; column++) {
      const offset = getOffset(row, column);
      const gray = 255 * ((voxels[offset] / 255) ** 2 * gain) ** 0.8;
      imageData.data.set([gray, gray, gray, 255], 4 * (row * columnCount + column));
      if (row && labels[offset] !== labels[getOffset(row - 1, column)]) outlines.rect(column * voxelWidth, row * voxelHeight, voxelWidth, 1);
      if (column && labels[offset] !== labels[getOffset(row, column - 1)]) outlines.rect(column * voxelWidth, row * voxelHeight, 1, voxelHeight);
    }
  }
  planeCanvas.getContext("2d").putImageData(imageData, 0, 0);
  context.imageSmoothingQuality = "high";
  context.drawImage(planeCanvas, 0, 0, columnCount * voxelWidth, rowCount * voxelHeight);
  context.fillStyle = `${PREDICTED_COLOR}b0`;
  if (getElement("outlines").checked && !state.blind) context.fill(outlines);
}

function drawFrame(context, [rowAxis, columnAxis, normalAxis]) {
  const [start, stop] = [box.start, box.stop].map((bound) => toCropCoordinates(bound.map((coordinate) => coordinate - 0.5)));
  const [x, y] = [columnAxis, rowAxis].map((axis) => (start[axis] + 0.5) * scales[axis]);
  const [width, height] = [columnAxis, rowAxis].map((axis) => (stop[axis] - start[axis]) * scales[axis]);
  const isPlaneInBox = cursor[normalAxis] >= start[normalAxis] && cursor[normalAxis] < stop[normalAxis];
  const dimmedArea = new Path2D();
  dimmedArea.rect(0, 0, context.canvas.width, context.canvas.height);
  if (isPlaneInBox) dimmedArea.rect(x, y, width, height);
  context.fillStyle = "#0004";
  context.fill(dimmedArea, "evenodd");
  context.strokeStyle = isPlaneInBox ? FRAME_COLOR : OUT_OF_BOX_FRAME_COLOR;
  context.lineWidth = 2;
  context.setLineDash(isPlaneInBox ? [] : [6, 6]);
  context.strokeRect(x, y, width, height);
  context.setLineDash([]);
}

// Return a point's canvas position and its distance in voxels from the view's plane, or null if
// that distance exceeds a nucleus's radius.
function projectPoint(point, [rowAxis, columnAxis, normalAxis]) {
  const cropPoint = toCropCoordinates(point);
  const planeDistance = Math.abs(cropPoint[normalAxis] - Math.round(cursor[normalAxis]));
  if (planeDistance > 0.5 + (0.5 * box.nucleusExtent[normalAxis]) / box.steps[normalAxis]) return null;
  const [x, y] = [columnAxis, rowAxis].map((axis) => (cropPoint[axis] + 0.5) * scales[axis]);
  return { x, y, planeDistance };
}

function drawPoints(context, viewAxes) {
  const isPredicted = (point) => box.centres.some((centre) => AXES.every((axis) => centre[axis] === point[axis]));
  const outsidePoints = getOutsidePoints();
  for (const point of [...outsidePoints, ...getCurrentPoints()]) {
    const projection = projectPoint(point, viewAxes);
    if (!projection) continue;
    const isCounted = !outsidePoints.includes(point);
    context.beginPath();
    context.arc(projection.x, projection.y, isCounted ? 5 : 2.5, 0, 2 * Math.PI);
    context.strokeStyle = "#000";
    context.lineWidth = 3.5;
    context.stroke();
    context.fillStyle = context.strokeStyle = !isCounted ? OUTSIDE_COLOR : isPredicted(point) ? PREDICTED_COLOR : ADDED_COLOR;
    context.lineWidth = 2;
    context.stroke();
    if (projection.planeDistance <= 0.5) context.fill();
  }
}

function drawCrosshair(context, viewName, [rowAxis, columnAxis]) {
  const [x, y] = [columnAxis, rowAxis].map((axis) => (cursor[axis] + 0.5) * scales[axis]);
  context.fillStyle = "#ffffff70";
  if (viewName === "xz" || isCrosshairVisible) context.fillRect(0, y, context.canvas.width, 1);
  if (viewName === "yz" || isCrosshairVisible) context.fillRect(x, 0, 1, context.canvas.height);
  context.font = "13px system-ui";
  context.fillStyle = "#fff";
  const planeLabel = viewName === "xy" ? `, plane ${Math.round(toImageCoordinates(cursor)[0])}` : "";
  if (is3d()) context.fillText(viewName + planeLabel, 6, 16);
}

// Scroll to the centre of the green frame, if the box or the zoom has changed since the last call.
let centredLayout;
function centreFrame() {
  const canvas = getElement("xy");
  const layout = `${box.id} ${canvas.width} ${canvas.height}`;
  if (layout === centredLayout) return;
  centredLayout = layout;
  const container = document.querySelector("main");
  const [, y, x] = getBoxCentre().map((coordinate, axis) => (coordinate + 0.5) / box.shape[axis]);
  const { left, top, width, height } = canvas.getBoundingClientRect();
  container.scrollBy(left + x * width - container.clientWidth / 2, top + y * height - container.clientHeight / 2);
}
