// Plays the videos that are in view, and follows a run that is still going.
"use strict";

const RELOAD_MILLISECONDS = 60_000;

// A browser decodes only so many videos at once.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) target.play().catch(() => (target.controls = true));
    else target.pause();
  }
});
document.querySelectorAll("video").forEach((video) => watcher.observe(video));

// A reload keeps the place on the page, but not that within the grid, so it waits for a pause.
if ("running" in document.body.dataset) {
  let timer;
  const postpone = () => {
    clearTimeout(timer);
    timer = setTimeout(() => location.reload(), RELOAD_MILLISECONDS);
  };
  for (const name of ["pointermove", "keydown", "scroll"]) addEventListener(name, postpone, true);
  postpone();
}
