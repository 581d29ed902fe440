// Runs once for the page: keeps its fields across a reload, and says when the server cannot be reached.
window.handlerLab = (() => {
  const PREFIX = "handler-lab:";
  const TABS = "open tabs";
  let names; // of the kept fields, by element id; unset until they are restored

  // Each browser tab has its own. A new one starts from the last Eval form and run.
  const outlivesThePage = (name) => name.startsWith("Eval ");

  function saved(name) {
    return JSON.parse(sessionStorage.getItem(PREFIX + name) ?? (outlivesThePage(name) ? localStorage.getItem(PREFIX + name) : null));
  }

  function keep(name, value) {
    if (!names) return;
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

  function restore(namesById, values) {
    names = namesById;
    const address = new URL(location);
    const run = address.searchParams.get("run");
    if (run) {
      keep("Eval selection", JSON.stringify({ run }));
      address.searchParams.delete("run"); // or a reload would leave whatever is open by then
      history.replaceState(null, "", address);
    }
    reopen(run ? ["Eval", "results"] : saved(TABS) ?? []);
    return Object.values(names).map((name, at) => saved(name) ?? values[at]);
  }

  // Gradio sends no more events once it has lost a stream, but people go on typing.
  addEventListener("input", ({ target }) => {
    const name = target.matches("textarea[data-testid=textbox]") && names?.[target.closest(".block")?.id];
    if (name) keep(name, target.value);
  });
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

  // Left alone, Gradio reloads the page after one failed request, and shows nothing when the login has ended.
  const send = window.fetch;
  window.fetch = async (url, options) => {
    if (!/\/gradio_api\/(queue\/join|upload)\b/.test(url)) return send(url, options);
    try {
      const response = await send(url, options);
      if (response.status === 401) say("Your login has ended. Your text is kept.", "Log in again");
      else if (response.ok) say("");
      else say((await response.clone().json().catch(() => ({}))).error ?? "The server refused that. Try again.");
      return response;
    } catch {
      say("The server cannot be reached. Your text is kept: try again.");
      return Response.json({}, { status: 502 });
    }
  };

  return { keep, saved, restore };
})();
