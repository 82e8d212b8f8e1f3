// Filters the report's table of rows that were fixed and broken. It only hides and shows them.
const [filter, stage, change, words, found] = ["filter", "stage", "change", "words", "found"].map(
  (id) => document.getElementById(id),
);
const rows = [...document.querySelectorAll("#changes tbody tr")];
const texts = rows.map((row) =>
  [...row.querySelectorAll(".text")].map((cell) => cell.textContent.toLowerCase()),
);

function show() {
  const wanted = words.value.trim().toLowerCase();
  rows.forEach((row, place) => {
    row.hidden = !(
      ["", row.dataset.stage].includes(stage.value) &&
      ["", row.dataset.change].includes(change.value) &&
      texts[place].some((text) => text.includes(wanted))
    );
  });
  found.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

filter.addEventListener("input", show);
filter.hidden = false;
show();
