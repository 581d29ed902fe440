// Follows the controls of the Results view. Each has `data-select`, the key of the selection that it sets.
const KEEPING_THE_PAGE = ["page", "opened", "target", "rival", "reviewed", "accuracy", "abstains"];
const FOLLOWING = { by: { slice: "", section: "details" }, show: { section: "replies" } };

function select(key, value, section) {
  const before = JSON.parse(props.value);
  const reset = { ...(KEEPING_THE_PAGE.includes(key) ? {} : { page: 0 }), ...FOLLOWING[key], ...(section && { section }) };
  props.value = JSON.stringify({ ...before, ...reset, [key]: value });
}

document.addEventListener("input", ({ target }) => target.dataset.select && select(target.dataset.select, target.value));
document.addEventListener("click", ({ target }) => {
  const { select: key, to, section } = target.closest("[data-select][data-to]")?.dataset ?? {};
  if (key) select(key, to, section);
  if (key && target.closest(".finding")) document.querySelector("#sections").scrollIntoView({ behavior: "smooth" });
});
// A run is read from its top, however far down the form was.
let shownRun;
watch("value", () => {
  const { run } = JSON.parse(props.value);
  if (run !== shownRun) scrollTo(0, 0);
  shownRun = run;
});
// The review's keys press its buttons.
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey;
  const control = [...document.querySelectorAll("#review [data-key]")].find((found) => found.dataset.key === event.key);
  if (event.key === "Escape" && event.target.closest("#review")) event.target.blur();
  if (isTyping || !control?.offsetParent) return;
  event.preventDefault();
  if (!control.matches("input")) return control.click();
  control.focus();
  control.select(); // the last answer stays there until the next card has come
});
