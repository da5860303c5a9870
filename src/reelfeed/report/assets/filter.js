// The search box and the menus. The address holds their state, so that Back undoes a step and a reload keeps it.
"use strict";

const form = document.querySelector(".filter");
const showing = document.querySelector("#showing");
const explore = document.querySelector("#explore");

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const choices = () => ({ sort: "", ...Object.fromEntries(new FormData(form)) });

/** Such as "Black borders: 5,030 of 19,506 files." */
function describeChoices({ show, search }) {
  const { text, dataset } = form.elements.show.selectedOptions[0];
  const clips = show === "left-out" ? lists["left-out"] : lists.clips;
  const parts = [[dataset.noun ?? "clip", clips, dataset.clips], ["file", lists.files, dataset.files]].flatMap(([noun, list, total]) => {
    const count = list?.matches.length ?? 0;
    if (total === undefined) return count && (!dataset.files || search) ? [counted(count, noun)] : [];
    return (count < total ? `${count.toLocaleString("en")} of ` : "") + counted(Number(total), noun);
  });
  const title = [show && text, search.trim() && `“${search.trim()}”`].filter(Boolean).join(", ");
  return `${title}: ${parts.join(", ") || "nothing on this page"}.`;
}

function showChoices() {
  const chosen = choices();
  for (const list of Object.values(lists)) list.show(chosen);
  explore.dataset.show = chosen.show;
  showing.hidden = !chosen.show && !chosen.search.trim();
  showing.firstElementChild.textContent = showing.hidden ? "" : describeChoices(chosen);
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const field of form.elements) {
    field.value = given.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
  showChoices();
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  const given = new URLSearchParams(Object.entries(choices()).filter(([, value]) => value));
  // All the letters of one search are one step back.
  const isTyping = target.name === "search";
  history[isTyping && history.state?.isTyping ? "replaceState" : "pushState"]({ isTyping }, "", `#${given.toString() || "all"}`);
  showChoices();
  // The results start where the form does, which may be far above once it has stuck to the top.
  if (explore.getBoundingClientRect().top < 0) explore.scrollIntoView();
});

for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    history.pushState(null, "", link.hash);
    readAddress();
    explore.scrollIntoView();
    (showing.hidden ? form.elements.show : showing).focus({ preventScroll: true });
  });
}
addEventListener("popstate", readAddress);
addEventListener("pageshow", readAddress);

document.querySelector(".controls").hidden = false;
readAddress();
document.body.classList.add("ready");
