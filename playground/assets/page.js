// Runs once for the page: keeps its fields across a reload.
window.handlerLab = (() => {
  const PREFIX = "handler-lab:";
  const TABS = "open tabs";
  let isRestored = false; // until then, a field's value is only its default

  // Each browser tab has its own. A new one starts from the last Eval form and run.
  const outlivesThePage = (name) => name.startsWith("Eval ");

  function saved(name) {
    return JSON.parse(sessionStorage.getItem(PREFIX + name) ?? (outlivesThePage(name) ? localStorage.getItem(PREFIX + name) : null));
  }

  function keep(name, value) {
    if (!isRestored) return;
    try {
      sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
      if (outlivesThePage(name)) localStorage.setItem(PREFIX + name, JSON.stringify(value));
    } catch {
      say("This page holds more than the browser can keep. A reload would lose some of it.");
    }
  }

  // An inner tab gets its button only once the outer one is shown.
  function reopen([id, ...inner], tries = 50) {
    const tab = document.querySelector(`[role=tab][data-tab-id="${id}"]`);
    if (!id || !tries) return;
    if (tab?.ariaSelected === "true") return reopen(inner);
    tab?.click();
    setTimeout(reopen, 40, [id, ...inner], tries - 1);
  }

  function restore(names, values) {
    isRestored = true;
    const address = new URL(location);
    const run = address.searchParams.get("run");
    if (run) {
      keep("Eval selection", JSON.stringify({ run }));
      address.searchParams.delete("run"); // or a reload would leave whatever is open by then
      history.replaceState(null, "", address);
    }
    reopen(run ? ["Eval", "results"] : saved(TABS) ?? []);
    return names.map((name, at) => saved(name) ?? values[at]);
  }

  // The second click of two would send again. The server checks too, but can be late.
  addEventListener("click", (event) => event.detail > 1 && event.target.matches("button.primary") && event.stopPropagation(), true);
  addEventListener("pagehide", () => {
    keep(TABS, [...document.querySelectorAll("[role=tab][aria-selected=true]")].filter((tab) => tab.offsetParent).map((tab) => tab.dataset.tabId));
  });

  function say(text, action) {
    document.querySelector("#connection")?.remove();
    if (!text) return;
    const banner = Object.assign(document.createElement("p"), { id: "connection", role: "alert", textContent: text });
    if (action) banner.append(Object.assign(document.createElement("button"), { textContent: action, onclick: () => location.reload() }));
    document.body.append(banner);
  }

  return { keep, saved, restore, say };
})();
