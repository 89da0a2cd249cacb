for (const heading of document.querySelectorAll(".sortable th")) {
  const sort = () => {
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      const [x, y] = [a.dataset.number, b.dataset.number];
      return x && y ? sign * (x - y) : x || y ? (x ? -1 : 1) : sign * a.textContent.localeCompare(b.textContent);
    };
    body.append(...[...body.rows].sort(compare));
  };
  heading.tabIndex = 0;
  heading.onclick = sort;
  heading.onkeydown = (event) => event.key === "Enter" && sort();
}
