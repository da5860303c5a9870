// Shows the changes in the lists, takes new ones from their ticks, and offers them for download.
"use strict";

const bar = document.querySelector("#changes");
const ticks = [...document.querySelectorAll("input[data-target]")].map((box) => ({
  box,
  item: box.closest("figure, li"),
  // Python and JavaScript spell the same JSON in different ways.
  target: (box.dataset.target = JSON.stringify(JSON.parse(box.dataset.target))),
  fileTarget: JSON.stringify([JSON.parse(box.dataset.target)[0], null, null]),
}));

function showCaption(item, caption) {
  item.querySelector(".caption.edited")?.remove();
  if (caption === undefined) return;
  const edited = Object.assign(document.createElement("p"), { className: "caption edited", dir: "auto", textContent: caption });
  item.querySelector(".captions")?.prepend(edited);
}

function showChanges() {
  for (const tick of ticks) {
    const { box, item, target, fileTarget } = tick, { keep, caption } = changes.get(target);
    const isFileOut = target !== fileTarget && changes.get(fileTarget).keep === false;
    const isChanged = keep !== undefined || caption !== undefined;
    if (!isChanged && !isFileOut && !tick.isMarked) continue; // There may be ten thousand.
    tick.isMarked = isChanged || isFileOut;
    box.checked = !isFileOut && (keep ?? box.defaultChecked);
    box.disabled = isFileOut;
    box.nextSibling.textContent = isFileOut ? " Its file is unticked" : " Keep";
    item.classList.toggle("out", box.defaultChecked && !box.checked);
    item.classList.toggle("changed", isChanged);
    if (caption !== tick.caption) showCaption(item, (tick.caption = caption));
  }
  for (const list of Object.values(lists)) list.forgetTexts();
  bar.hidden = changes.size === 0;
  bar.querySelector("[role=status]").textContent = `${counted(changes.size, "edit")}.`;
  bar.querySelector(".unsaved").hidden = changes.isStored;
}

document.addEventListener("change", ({ target: box }) => {
  if (box.dataset.target) changes.set(box.dataset.target, { keep: box.checked === box.defaultChecked ? undefined : box.checked });
});
bar.querySelector("[name=download]").addEventListener("click", ({ target }) => downloadTable(changes.list(), target.value));
bar.querySelector("[name=discard]").addEventListener("click", () => {
  if (!confirm(`Undo ${counted(changes.size, "edit")}?`)) return;
  changes.clear();
  showChoices();
  form.elements.show.focus({ preventScroll: true });
});
changes.addEventListener("change", showChanges);
showChanges();
showChoices();
changes.opened.then(() => changes.size && showChoices()); // They may ask for what was changed.
