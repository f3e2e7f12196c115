// A click on a heading sorts by its column: names from A, numbers from the highest, and the other way the next time.
for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table"), names = heading.classList.contains("name");
    const before = heading.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : names, sign = ascending ? 1 : -1;
    const text = (row) => row.cells[heading.cellIndex].textContent;
    const number = (row) => (text(row) === "baseline" ? 0 : parseFloat(text(row).replaceAll(",", "")));
    const byName = (a, b) => sign * text(a).localeCompare(text(b), undefined, { numeric: true });
    const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)) || 0;
    for (const row of [...table.tBodies[0].rows].sort(names ? byName : byNumber)) table.tBodies[0].append(row);
    for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  });
}
