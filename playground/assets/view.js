// Runs once for each of our HTML views. Gradio provides `element`, `trigger` and `watch`.
// An element with `data-action` sends its data as the event that `data-event` names, or as `select`.
const REPEAT_MILLISECONDS = 700;
const toggled = new Map();
const turns = () => element.closest(".turns");
let following = true;
let lastTop = 0;
let lastOpened;
let lastOnce = -Infinity;
let pressed;
let beingSaved = [];
let typedFor; // the case whose answer is being typed, since a growing run may put another in its place

// An edit that was neither saved nor cancelled comes back when its turn is edited again.
const draftName = (box) => `${box.dataset.draft} of ${box.defaultValue}`;
const drafts = (within) => [...(within?.querySelectorAll("[data-draft]") ?? [])];
const announce = (box) => box.dispatchEvent(new Event("draft", { bubbles: true }));

function copy(code) {
  getSelection().selectAllChildren(code); // without HTTPS there is no clipboard, but Ctrl+C still works
  navigator.clipboard?.writeText(code.textContent);
}

function act(event) {
  const target = event.target.closest("[data-action]");
  if (!target) return;
  const form = target.closest(".editor, .tool-results, .typed-answer");
  const box = form?.querySelector("textarea, input");
  const data = { ...target.dataset, text: box?.value, texts: drafts(form).map((each) => each.value) };
  if (target.closest(".typed-answer")) Object.assign(data, typedFor);
  typedFor = undefined;
  const names = drafts(form).map(draftName);
  if (["save", "results"].includes(data.action)) beingSaved = names; // they are kept until the server has them
  else for (const name of names) handlerLab.keep(name, null);
  if (target.closest(".typed-answer")) box.blur(); // or the next keys would add to this answer
  if (data.action === "copy") return copy(target.closest("section").querySelector("pre"));
  if ("once" in data) { // the second click of two would land on what the first has brought
    if (event.timeStamp - lastOnce < REPEAT_MILLISECONDS) return;
    lastOnce = event.timeStamp;
  }
  if (data.confirm && !confirm(data.confirm)) return;
  if (data.ask && (data.text = prompt(data.ask, data.answer)) === null) return;
  trigger(data.event ?? "select", data);
}

element.addEventListener("click", (event) => {
  const fold = event.target.closest("summary")?.parentElement;
  if (fold) toggled.set(fold.dataset.fold, !fold.open);
  act(event);
});
// A redraw between pressing and letting go replaces the button, and the browser then sends no click.
element.addEventListener("pointerdown", ({ target }) => (pressed = target.closest("button")));
element.addEventListener("pointerup", ({ target }) => {
  const button = target.closest("button");
  if (pressed && !pressed.isConnected && button?.outerHTML === pressed.outerHTML) button.click();
});
element.addEventListener("input", ({ target }) => {
  const use = target.closest(".typed-answer")?.querySelector("button");
  if (use) typedFor = target.value ? (typedFor ?? { ...use.dataset }) : undefined;
  if (!target.dataset.draft) return;
  handlerLab.keep(draftName(target), target.value);
  announce(target);
});
element.addEventListener("focusin", ({ target }) => target.matches(".typed-answer input") && (typedFor = undefined));
element.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("[data-action]:not(button)")) act(event);
  if (event.key === "Enter" && !event.isComposing) event.target.closest(".typed-answer")?.querySelector("button:not(:focus)")?.click();
});
// Only scrolling up stops it: the event of our own scrolling can come after the text has grown again.
turns()?.addEventListener("scroll", ({ currentTarget: box }) => {
  following = box.scrollHeight - box.scrollTop - box.clientHeight < 40 || (following && box.scrollTop >= lastTop);
  lastTop = box.scrollTop;
});

// A redraw resets what the visitor has folded, misses the values of controls, and does not follow growing text.
function afterDrawing() {
  for (const fold of element.querySelectorAll("details")) fold.open = toggled.get(fold.dataset.fold) ?? fold.open;
  for (const control of element.querySelectorAll("[data-value]:not(input:focus)")) control.value = control.dataset.value;
  for (const box of drafts(element)) {
    box.value = handlerLab.saved(draftName(box)) ?? box.defaultValue;
    announce(box);
  }
  if (!drafts(element).length) for (const name of beingSaved.splice(0)) handlerLab.keep(name, null);
  const opened = element.querySelector(".alternatives, .editor, .case");
  if (opened && opened.textContent !== lastOpened) opened.scrollIntoView({ block: "nearest" });
  if (following && turns() && !turns().querySelector(".alternatives, .editor")) turns().scrollTop = turns().scrollHeight;
  lastOpened = opened?.textContent;
}
watch("value", () => requestAnimationFrame(afterDrawing));
