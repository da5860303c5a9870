// The edits table, as datasets/edits.py reads it. A row is a path, a start, an end, a caption and whether to keep,
// and then the cells of any columns that the user added, which come ready to be written.
"use strict";

const table = JSON.parse(document.querySelector("#table").textContent);

// What a spreadsheet would take for a formula, a number, a date or a truth value, as in `guard` there.
const NOT_TEXT = /^'*(?:[=+\-@ ]|[0-9][0-9 .,:/%e+-]*$|(?:true|false)$)/i;

const cell = (text) => (/^ | $|[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
const textCell = (text) => cell(NOT_TEXT.test(text) ? `'${text}` : text);

function lineOf([path, start, end, caption, keep, ...own]) {
  const times = [start, end].map((seconds) => seconds?.toFixed(4) ?? "");
  const verdict = keep === null ? "" : keep ? "yes" : "no";
  const ownCells = table.ownColumns.map((_, place) => cell(own[place] ?? ""));
  return [textCell(path), ...times, textCell(caption ?? ""), verdict, table.version, ...ownCells].join(",");
}

const isSameTime = (a, b) => (a === null || b === null ? a === b : Math.abs(a - b) <= table.toleranceSeconds);

/** The rows that the plan was made with, and these changes, each a target with its `caption`, its `keep` or both. */
function tableText(changes) {
  const rows = structuredClone(table.rows ?? []);
  for (const [[path, start, end], { caption, keep }] of changes) {
    const own = rows.filter((row) => row[0] === path && isSameTime(row[1], start) && isSameTime(row[2], end));
    if (own.length === 0) rows.push((own[0] = [path, start, end, null, null]));
    for (const row of own) row.splice(3, 2, caption ?? row[3], keep ?? row[4]);
  }
  const header = [...table.columns, ...table.ownColumns].map(cell).join(",");
  // Excel reads UTF-8 only after this mark.
  return `\ufeff${[header, ...rows.map(lineOf)].join("\r\n")}\r\n`;
}

function downloadTable(changes, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([tableText(changes)], { type: "text/csv" }));
  link.download = name;
  link.click();
}
