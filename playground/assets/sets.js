// The editor of sets. Its value is a JSON list of rows, of which the first is common to all sets.
const list = element.querySelector(".sets");
const controlsOf = (section) => [...section.querySelectorAll("[name]")];
const rows = () => [...list.children].map((section) => Object.fromEntries(controlsOf(section).map((each) => [each.name, each.value])));

// A set of an earlier run brings its examples as rows in JSON. Each stored row has the file's own in `columns`.
function examplesIn(text) {
  try {
    const examples = JSON.parse(text).map((row) => row.columns ?? row);
    return examples.every((row) => row.constructor === Object) ? examples : [];
  } catch {
    return [];
  }
}

function showExamples(section) {
  const examples = examplesIn(section.querySelector("[name=shots]").value);
  const columns = [...new Set(examples.flatMap(Object.keys))];
  const table = section.querySelector("table");
  const line = (tag, cells) => table.insertRow().append(...cells.map((cell) =>
    Object.assign(document.createElement(tag), { textContent: typeof cell === "string" ? cell : JSON.stringify(cell) })));
  section.classList.toggle("has-examples", examples.length > 0);
  section.querySelector("summary").textContent = `${examples.length} example${examples.length === 1 ? "" : "s"}`;
  line("th", columns);
  for (const row of examples) line("td", columns.map((name) => row[name]));
}

function draw(shown) {
  list.replaceChildren(...shown.map((row, at) => {
    const section = element.querySelector("template").content.firstElementChild.cloneNode(true);
    if (at) section.classList.add("optional", "for-compare");
    for (const control of controlsOf(section)) {
      control.value = row[control.name] ?? "";
      if (at) control.removeAttribute("placeholder");
    }
    showExamples(section);
    return section;
  }));
}

function freeName(stem, taken) {
  let number = 2;
  while (taken.some((row) => row.name === `${stem} ${number}`)) number++;
  return `${stem} ${number}`;
}

element.addEventListener("input", () => (props.value = JSON.stringify(rows())));
element.addEventListener("click", ({ target }) => {
  const changed = rows();
  const at = [...list.children].indexOf(target.closest(".set"));
  if (target.dataset.do === "add") changed.push({ name: freeName("set", changed) });
  else if (target.dataset.do === "remove") changed.splice(at, 1);
  else if (target.dataset.do === "duplicate") changed.splice(at + 1, 0, { ...changed[at], name: freeName(changed[at].name, changed) });
  else if (target.dataset.do === "no examples") changed[at].shots = "";
  else return;
  draw(changed);
  props.value = JSON.stringify(rows());
});
watch("value", () => props.value !== JSON.stringify(rows()) && draw(JSON.parse(props.value)));
draw(JSON.parse(props.value));
