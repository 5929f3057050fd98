const collator = new Intl.Collator(undefined, { numeric: true });

document.addEventListener("click", (event) => {
  const heading = event.target.closest("th");
  if (!heading?.querySelector("button")) return;
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const cell of heading.parentElement.cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

  const isNumeric = heading.classList.contains("numeric");
  const sortEntries = [...body.rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, text, number: parseFloat(text) };
  });
  // Cells with no number, such as "failed", stay last in both directions.
  sortEntries.sort((a, b) =>
    isNumeric
      ? isNaN(a.number) - isNaN(b.number) || sign * (a.number - b.number) || 0
      : sign * collator.compare(a.text, b.text),
  );
  body.replaceChildren();
  for (const { row } of sortEntries) body.append(row);
});
