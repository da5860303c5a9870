// Joins each file's timeline to the clips of it that the page shows.
"use strict";

const TIMELINE_LENGTH = 1000;
const cards = lists.clips?.items.map((item) => item.element) ?? [];
const timelines = new Map([...document.querySelectorAll(".timeline")].map((each) => [each.dataset.row, each]));

const tickOf = (card) => card.querySelector("input[data-target]");
const timesOf = (card) => JSON.parse(tickOf(card).dataset.target).slice(1);
const timelineOf = (card) => timelines.get(card.dataset.row);

/** A copy of its file's timeline with this clip marked, or null if there is none. */
function markedTimeline(card) {
  const timeline = timelineOf(card)?.cloneNode(true);
  if (!timeline) return null;
  const [start, end] = timesOf(card).map((seconds) => (TIMELINE_LENGTH * seconds) / timeline.dataset.seconds);
  const mark = document.createElementNS(timeline.namespaceURI, "path");
  mark.setAttribute("class", "here");
  mark.setAttribute("d", `M${start} 0.05H${Math.max(end, start + 4)}V1.95H${start}z`);
  timeline.append(mark);
  return timeline;
}

/** The cards of a timeline's file, and the one that is nearest to a click on it. */
function cardsAt(timeline, clientX) {
  const { left, width } = timeline.getBoundingClientRect();
  const seconds = ((clientX - left) / width) * timeline.dataset.seconds;
  const distance = (card) => Math.abs(timesOf(card).reduce((start, end) => (start + end) / 2) - seconds);
  const own = cards.filter((card) => card.dataset.row === timeline.dataset.row);
  return [own, own.reduce((best, card) => (distance(card) < distance(best) ? card : best))];
}

for (const card of cards) timelineOf(card)?.classList.add("playable");
