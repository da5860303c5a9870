// One sample, large and moving, with its crop outlined and its caption open to editing.
"use strict";

const viewer = document.querySelector("#viewer");
const part = (selector) => viewer.querySelector(selector);
const [video, captionBox, keepBox, seek] = ["video", "textarea", "[name=keep]", "[name=seek]"].map(part);
let viewed = { among: [], card: null, plannedCaption: "" };

function view(among, card) {
  const { crop, aspect, caption, hasVariants } = JSON.parse(card.dataset.view);
  const tick = tickOf(card), place = among.indexOf(card);
  captionBox.value = caption ?? ""; // The box has its own way with line ends.
  viewed = { among, card, plannedCaption: captionBox.value.trim() };
  captionBox.value = changes.get(tick.dataset.target).caption ?? captionBox.value;
  captionBox.placeholder = card.querySelector(".caption:not(.edited)").textContent;
  part(".variants").hidden = !hasVariants;
  part(".too-long").hidden = caption !== null;
  part(".place").textContent = `${(place + 1).toLocaleString("en")} of ${among.length.toLocaleString("en")}`;
  const details = [...card.querySelector(".details").cloneNode(true).children, markedTimeline(card)];
  part(".details").replaceChildren(...details.filter(Boolean));
  showPicture(card.dataset.whole, aspect, crop);
  showTick();
  if (!viewer.open) viewer.showModal();
}

function showPicture(url, aspect, crop) {
  const isMoving = url.startsWith("data:video");
  video.hidden = part(".player").hidden = !isMoving;
  part("img").hidden = isMoving;
  part(".unplayable").hidden = true;
  video.pause();
  (isMoving ? video : part("img")).src = url;
  if (isMoving) video.play().catch(() => {}); // Refused, or overtaken by the next sample.
  part(".stage").style.setProperty("--aspect", aspect);
  ["left", "top", "width", "height"].forEach((side, place) => (part(".outline").style[side] = `${100 * crop[place]}%`));
}

function showTick() {
  if (!viewed.card) return;
  const { checked, disabled, nextSibling } = tickOf(viewed.card);
  Object.assign(keepBox, { checked, disabled });
  keepBox.nextSibling.textContent = nextSibling.textContent;
  part(".details").classList.toggle("out", !checked);
}

function step(by) {
  const { among, card } = viewed;
  view(among, among.at((among.indexOf(card) + by) % among.length));
}

document.addEventListener("click", ({ target, clientX }) => {
  const button = target.closest(".open, .edit"), timeline = target.closest(".timeline.playable");
  if (button) view(lists.clips.matches, button.closest("li"));
  if (button?.matches(".edit")) captionBox.focus();
  if (timeline) view(...cardsAt(timeline, clientX));
});

const actions = {
  previous: () => step(-1),
  next: () => step(1),
  close: () => viewer.close(),
  play: () => (video.paused ? video.play() : video.pause()),
};
for (const [name, act] of Object.entries(actions)) part(`[name=${name}]`).addEventListener("click", act);

viewer.addEventListener("keydown", (event) => {
  const act = { ArrowLeft: actions.previous, ArrowRight: actions.next, k: () => keepBox.click() }[event.key.replace(/^K$/, "k")];
  if (!act || event.target === captionBox || event.target === seek || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  act();
});
viewer.addEventListener("close", () => {
  if (viewer.open) return; // The event comes late, and it has been opened again.
  video.pause();
  if (viewed.among === lists.clips.matches) viewed.card.querySelector(".open").focus();
});

keepBox.addEventListener("change", () => tickOf(viewed.card).click());
captionBox.addEventListener("input", () => {
  const caption = captionBox.value.trim(), isNew = caption && caption !== viewed.plannedCaption;
  changes.set(tickOf(viewed.card).dataset.target, { caption: isNew ? caption : undefined });
});
changes.addEventListener("change", showTick);

for (const name of ["play", "pause"]) video.addEventListener(name, () => (part("[name=play]").textContent = video.paused ? "Play" : "Pause"));
video.addEventListener("timeupdate", () => (seek.value = video.currentTime / video.duration || 0));
video.addEventListener("error", () => (part(".unplayable").hidden = false));
seek.addEventListener("input", () => {
  video.pause();
  video.currentTime = seek.value * video.duration || 0;
});
