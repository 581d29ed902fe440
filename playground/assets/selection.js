// Follows the controls of the Results view. Each has `data-select`, the key of the selection that it sets.
const KEEPING_THE_PAGE = ["page", "opened", "chosen", "target", "rival"];

function select(key, value) {
  const before = JSON.parse(props.value);
  const reset = { ...(KEEPING_THE_PAGE.includes(key) ? {} : { page: 0 }), ...(key === "by" ? { slice: "" } : {}) };
  props.value = JSON.stringify({ ...before, ...reset, [key]: value });
}

document.addEventListener("input", ({ target }) => target.dataset.select && select(target.dataset.select, target.value));
document.addEventListener("click", ({ target }) => {
  const { select: key, to } = target.closest("[data-select][data-to]")?.dataset ?? {};
  if (key) select(key, to);
});
