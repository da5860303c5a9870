// Search and paging. Without this script the page shows everything that it holds.
"use strict";

const form = document.querySelector(".filter");
const fold = (text) => text.normalize("NFC").toLowerCase();
const lists = [...document.querySelectorAll(".paged")].map((root) => ({
  root,
  pageSize: Number(root.dataset.pageSize),
  items: [...root.querySelector("ul").children].map((element) => ({
    element,
    text: fold(element.textContent),
    tags: element.dataset.tags.split(" "),
  })),
}));

function show(list, limit) {
  const words = fold(form.elements.words.value).split(/\s+/);
  const tag = form.elements.tag.value;
  let numMatching = 0;
  for (const { element, text, tags } of list.items) {
    const matches = (!tag || tags.includes(tag)) && words.every((word) => text.includes(word));
    element.hidden = !matches || ++numMatching > limit;
  }
  const more = list.root.querySelector(".more");
  more.hidden = numMatching <= limit;
  more.textContent = `Show more (${(numMatching - limit).toLocaleString("en")} left)`;
  more.onclick = () => show(list, 4 * limit);
  list.root.querySelector(".none").hidden = numMatching > 0;
  list.root.classList.toggle("empty", numMatching === 0);
}

function showAll() {
  lists.forEach((list) => show(list, list.pageSize));
}

form.addEventListener("input", () => {
  showAll();
  // The results start where the form does, which may be far above once it has stuck to the top.
  if (form.parentElement.getBoundingClientRect().top < 0) form.parentElement.scrollIntoView();
});
form.addEventListener("submit", (event) => event.preventDefault());
for (const link of document.querySelectorAll("[data-show]")) {
  link.addEventListener("click", () => {
    form.elements.words.value = "";
    form.elements.tag.value = link.dataset.show;
    showAll();
  });
}
form.hidden = false;
showAll();
document.body.classList.add("ready");
