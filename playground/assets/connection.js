// Runs once for the page, and stands between Gradio and a server that cannot be reached.
// Once Gradio sees a request or its stream fail, it drops every event until it has reloaded the page, also the events
// that keep what people go on typing. So it never gets to see a failure.
(() => {
  const RETRY_MILLISECONDS = 1000;
  const send = window.fetch;
  const { say } = handlerLab;
  const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  // An event's id comes once when it is queued and once when it ends, in either order.
  const openEvents = new Set();
  const toggle = (id) => openEvents.delete(id) || openEvents.add(id);

  async function request(url, options) {
    try {
      const response = await send(url, options);
      const body = await response.clone().json().catch(() => ({}));
      if (body.event_id) toggle(body.event_id);
      if (response.status === 401) say("Your login has ended. Your text is kept.", "Log in again");
      else say(response.ok ? "" : body.error ?? "The server refused that. Try again.");
      return response;
    } catch {
      say("The server cannot be reached. Your text is kept: try again.");
      return Response.json({}, { status: 502 });
    }
  }

  // The answers that were on their way are gone, and only a new page asks for them again.
  async function reloadOnceBack(url) {
    say("The connection is lost. Your text is kept, and the page reloads once the server is back.");
    do await pause(RETRY_MILLISECONDS);
    while (!(await send(new URL("../../theme.css", url), { cache: "no-store" }).then(({ status }) => status < 500, () => false)));
    document.activeElement?.blur(); // a list takes what was typed into it only now
    await pause(100);
    location.reload();
  }

  async function relay(stream, gradio) {
    const pass = (message) => gradio.enqueue(new TextEncoder().encode(`${message}\n\n`));
    try {
      const response = await send(stream);
      if (!response.ok) throw new Error(response.statusText);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", read; !(read = await reader.read()).done; ) {
        const messages = (rest + read.value).split("\n\n");
        rest = messages.pop();
        for (const message of messages) {
          const { msg, event_id } = JSON.parse(message.slice("data:".length));
          if (msg === "process_completed") toggle(event_id);
          pass(message);
        }
      }
      gradio.close();
    } catch (error) {
      if (stream.signal.aborted) gradio.error(error); // Gradio has closed it
      else if (openEvents.size) reloadOnceBack(stream.url);
      else pass('data: {"msg": "close_stream"}');
    }
  }

  window.fetch = async (resource, options) => {
    const url = String(resource.url ?? resource);
    if (/\/gradio_api\/(queue\/join|upload)\b/.test(url)) return request(resource, options);
    if (!url.includes("/gradio_api/queue/data")) return send(resource, options);
    const stream = new Request(resource, options);
    return new Response(new ReadableStream({ start: (gradio) => void relay(stream, gradio) }));
  };
})();
