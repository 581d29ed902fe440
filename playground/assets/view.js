// Runs once for each of our HTML views. Gradio provides `element`, `trigger` and `watch`.
const unfolded = new Set();
let following = true;
let lastOpened;

function act(event) {
  const target = event.target.closest("[data-action]");
  if (!target) return;
  if (target.dataset.action === "copy") {
    const code = target.closest("section").querySelector("pre");
    getSelection().selectAllChildren(code); // without HTTPS there is no clipboard, but Ctrl+C still works
    navigator.clipboard?.writeText(code.textContent);
    return;
  }
  const text = target.closest(".editor")?.querySelector("textarea").value;
  trigger("select", { ...target.dataset, text });
}

element.addEventListener("click", (event) => {
  const fold = event.target.closest("summary")?.parentElement;
  if (fold) fold.open ? unfolded.delete(fold.dataset.fold) : unfolded.add(fold.dataset.fold);
  act(event);
});
element.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("[data-action]:not(button)")) act(event);
});
element.addEventListener("scroll", ({ target }) => {
  if (target.matches(".turns")) following = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
}, true);

// A redraw resets what the visitor has unfolded, and does not follow growing text.
watch("value", () => requestAnimationFrame(() => {
  for (const fold of element.querySelectorAll("details")) fold.open = unfolded.has(fold.dataset.fold);
  const turns = element.querySelector(".turns");
  const opened = element.querySelector(".alternatives, .editor, .case h4");
  if (opened && opened.textContent !== lastOpened) (opened.closest(".case") ?? opened).scrollIntoView({ block: "nearest" });
  if (!opened && turns && following) turns.scrollTop = turns.scrollHeight;
  lastOpened = opened?.textContent;
}));
