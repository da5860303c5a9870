// How well an item answers a search.
"use strict";

const fold = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replace(/\s+/g, " ").trim();
const wordsOf = (text) => ` ${text.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim()} `;

/** The texts of an item that are searched. A path also counts without its folders. */
function searchedTexts(element) {
  const texts = [...element.querySelectorAll(".path, .caption, .reason, .badge")].map((part) => fold(part.textContent));
  return [...texts, fold(element.querySelector(".path").textContent.split("/").pop())];
}

/** A function from such texts to a rank, where 0 is an exact hit and Infinity is no match. */
function rankerFor(query) {
  const phrase = fold(query), parts = phrase.split(" "), words = wordsOf(phrase);
  return (texts) => {
    if (!parts.every((part) => texts.some((text) => text.includes(part)))) return Infinity;
    if (texts.includes(phrase)) return 0;
    const plain = texts.map(wordsOf);
    if (plain.includes(words)) return 1;
    if (plain.some((text) => text.includes(words))) return 2;
    return texts.some((text) => text.includes(phrase)) ? 3 : 4;
  };
}
