// The lists of clips and files: filtered, sorted, and shown a page at a time. Without a script they show everything.
"use strict";

class List {
  constructor(root) {
    this.root = root;
    this.more = root.querySelector(".more");
    this.items = [...root.querySelector("ul").children].map((element) => ({
      element,
      tags: element.dataset.tags.split(" "),
      scores: new Map(Object.entries(JSON.parse(element.dataset.scores ?? "{}"))),
    }));
    this.more.addEventListener("click", () => this.showMore());
  }

  /** `sort` is "up:" or "down:" and the name of a score, or else empty. */
  show({ show, search, sort }) {
    const rank = search.trim() ? rankerFor(search) : null;
    const tagged = this.items.filter((item) => hasTag(item, show));
    for (const item of tagged) item.rank = rank ? rank((item.texts ??= searchedTexts(item.element))) : 0;
    const byScore = sort ? comparerOf(sort) : () => 0;
    this.matches = tagged
      .filter((item) => item.rank < Infinity)
      .sort((a, b) => byScore(a, b) || a.rank - b.rank)
      .map((item) => item.element);
    this.showFirst(Number(this.root.dataset.pageSize));
  }

  showFirst(limit) {
    const shown = new Set(this.matches.slice(0, limit)), numLeft = this.matches.length - shown.size;
    for (const { element } of this.items) element.hidden = !shown.has(element);
    this.root.querySelector("ul").prepend(...shown);
    this.limit = limit;
    this.more.hidden = numLeft === 0;
    this.more.textContent = `Show more (${numLeft.toLocaleString("en")} left)`;
    this.root.querySelector(".none").hidden = shown.size > 0;
    this.root.classList.toggle("empty", shown.size === 0);
  }

  /** The keyboard goes on from the first new item, since the button moves away or vanishes. */
  showMore() {
    const first = this.matches[this.limit];
    this.showFirst(4 * this.limit);
    first.tabIndex = -1;
    first.focus();
  }

  forgetTexts() {
    for (const item of this.items) item.texts = null;
  }
}

function hasTag({ element, tags }, tag) {
  if (tag === "changed") return element.matches(".changed") || element.querySelector(".changed") !== null;
  return !tag || tags.includes(tag);
}

/** Items without the score come last either way. */
function comparerOf(sort) {
  const sign = sort.startsWith("up:") ? 1 : -1, name = sort.slice(sort.indexOf(":") + 1);
  return (a, b) => {
    const [first, second] = [a.scores.get(name), b.scores.get(name)];
    if (first === undefined || second === undefined) return (first === undefined) - (second === undefined);
    return sign * (typeof first === "string" ? first.localeCompare(second) : first - second);
  };
}

/** By the id of each list's section. */
const lists = Object.fromEntries(
  [...document.querySelectorAll(".paged")].map((root) => [root.closest("section").id, new List(root)]),
);
