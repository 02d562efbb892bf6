// The table of all cases: sorting, filtering and its CSV.

const body = document.querySelector("#cases tbody");
const rows = [...body.rows];
const headings = [...document.querySelectorAll("#cases th")];
const collator = new Intl.Collator("en", { numeric: true });

headings.forEach((heading, column) => {
  heading.addEventListener("click", () => {
    const direction = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = direction > 0 ? "ascending" : "descending";
    const isNumber = heading.classList.contains("number");
    const keyOf = ({ dataset, textContent }) =>
      isNumber ? Number(dataset.value?.replace("inf", "Infinity")) : textContent.replace(/^\P{L}\s/u, "");
    const keyed = rows.map((row) => [keyOf(row.cells[column]), row]);
    // What was not measured goes last either way.
    keyed.sort(([a], [b]) =>
      isNumber ? Number.isNaN(a) - Number.isNaN(b) || direction * (a - b) : direction * collator.compare(a, b),
    );
    body.append(...keyed.map(([, row]) => row));
  });
});

document.getElementById("filter").addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].slice(0, 4).map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length}`;
});

document.getElementById("download").addEventListener("click", () => {
  const link = document.createElement("a");
  // The mark at the start tells a spreadsheet that this is UTF-8.
  link.href = URL.createObjectURL(new Blob(["\ufeff", data.csv], { type: "text/csv" }));
  link.download = "gradmark.csv";
  link.click();
});
