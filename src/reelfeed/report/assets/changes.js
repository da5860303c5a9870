// What the user has changed, kept in the browser's storage. A target is the JSON of a path, a start and an end.
"use strict";

class Changes extends EventTarget {
  #byTarget = new Map();
  #isOpen = false;
  isStored = false; // Until the store is open, which a browser may never allow.

  constructor() {
    super();
    this.opened = this.#open();
    addEventListener("beforeunload", (event) => this.size && !this.isStored && event.preventDefault());
  }

  get size() {
    return this.#byTarget.size;
  }

  get(target) {
    return this.#byTarget.get(target) ?? {};
  }

  /** A `caption` or a `keep` that is undefined is as the plan has it. */
  set(target, fields) {
    const change = { ...this.get(target), ...fields };
    if (change.caption === undefined && change.keep === undefined) this.#byTarget.delete(target);
    else this.#byTarget.set(target, change);
    this.#save();
  }

  clear() {
    this.#byTarget.clear();
    this.#save();
  }

  list() {
    return [...this.#byTarget].map(([target, change]) => [JSON.parse(target), change]);
  }

  async #open() {
    // A local page that touches localStorage too early may get from Chromium a store that ends with the page.
    // This query is answered only once the browser knows the page.
    try {
      await indexedDB.databases();
    } catch {
      // localStorage may work all the same.
    }
    const early = this.#byTarget;
    this.#isOpen = this.isStored = true;
    this.#load();
    for (const [target, change] of [...early]) this.set(target, change);
    // Another tab shows the same report.
    addEventListener("storage", ({ key }) => key === table.key && this.#load());
  }

  #load() {
    try {
      this.#byTarget = new Map(JSON.parse(localStorage.getItem(table.key)));
    } catch {
      this.isStored = false;
    }
    this.dispatchEvent(new Event("change"));
  }

  #save() {
    if (this.#isOpen) this.#store();
    this.dispatchEvent(new Event("change"));
  }

  #store() {
    try {
      if (this.size) localStorage.setItem(table.key, JSON.stringify([...this.#byTarget]));
      else localStorage.removeItem(table.key);
      this.isStored = true;
    } catch {
      this.isStored = false;
    }
  }
}

const changes = new Changes();
