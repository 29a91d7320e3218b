// Zooms and pans the graph. The viewport scrolls as any element does.

const [viewport, canvas] = ["viewport", "canvas"].map(byId);
let zoom = 1;

function zoomTo(wanted, at = middleOf(viewport)) {
  const before = canvas.firstChild?.getBoundingClientRect();
  if (!before) return;
  const factor = Math.min(2, Math.max(0.1, wanted)) / zoom;
  canvas.style.zoom = zoom *= factor;
  const after = canvas.firstChild.getBoundingClientRect();
  viewport.scrollBy(after.x + (at.x - before.x) * factor - at.x, after.y + (at.y - before.y) * factor - at.y);
}

function middleOf(element) {
  const { x, y, width, height } = element.getBoundingClientRect();
  return { x: x + width / 2, y: y + height / 2 };
}

function fit() {
  const content = canvas.firstChild?.getBoundingClientRect();
  if (!content) return;
  const [width, height] = [viewport.clientWidth - 60, viewport.clientHeight - 60];
  zoomTo(Math.min(1, (zoom * width) / content.width, (zoom * height) / content.height));
}

function bringIntoView(element) {
  const [box, frame] = [element, viewport].map((each) => each.getBoundingClientRect());
  const isInside =
    box.top >= frame.top && box.bottom <= frame.bottom && box.left >= frame.left && box.right <= frame.right;
  if (!isInside)
    element.scrollIntoView({ block: box.height > frame.height ? "start" : "center", inline: "center" });
}

/** Runs `redraw`, after which the box that `find` finds is where it was on the screen. */
function keepingInPlace(find, redraw) {
  const topOf = (element) => element && { x: middleOf(element).x, y: element.getBoundingClientRect().y };
  const before = topOf(find());
  redraw();
  const after = topOf(find());
  if (before && after) viewport.scrollBy(after.x - before.x, after.y - before.y);
}

byId("zoom-in").onclick = () => zoomTo(zoom * 1.25);
byId("zoom-out").onclick = () => zoomTo(zoom / 1.25);
byId("fit").onclick = fit;
viewport.onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoomTo(zoom * Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 120), event);
};
viewport.onpointerdown = (down) => {
  if (down.pointerType !== "mouse" || down.target === viewport || down.target.closest("button")) return;
  viewport.setPointerCapture(down.pointerId);
  viewport.onpointermove = (event) => viewport.scrollBy(-event.movementX, -event.movementY);
};
viewport.onlostpointercapture = () => (viewport.onpointermove = null);
