// The edits table, as datasets/edits.py reads it. A row is a path, a start, an end, a caption and whether to keep.
"use strict";

const table = JSON.parse(document.querySelector("#table").textContent);

// What a spreadsheet would take for a formula, a number, a date or a truth value, as in `guard` there.
const NOT_TEXT = /^'*(?:[=+\-@ ]|[0-9][0-9 .,:/%e+-]*$|(?:true|false)$)/i;

function textCell(text) {
  const guarded = NOT_TEXT.test(text) ? `'${text}` : text;
  return /[",;\t\r\n]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

function lineOf([path, start, end, caption, keep]) {
  const times = [start, end].map((seconds) => seconds?.toFixed(4) ?? "");
  return [textCell(path), ...times, textCell(caption ?? ""), keep === null ? "" : keep ? "yes" : "no", table.version].join(",");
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
  // Excel reads UTF-8 only after this mark.
  return `\ufeff${[table.columns.join(","), ...rows.map(lineOf)].join("\r\n")}\r\n`;
}

function downloadTable(changes, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([tableText(changes)], { type: "text/csv" }));
  link.download = name;
  link.click();
}
