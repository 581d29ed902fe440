// Each preset is an entry of its own in localStorage, so that two browser tabs cannot overwrite each other's.
// The value maps names to JSON text, which is empty for a deleted one. The server sends only what has changed.
const PREFIX = "handler-lab-preset:";

function read() {
  const own = Object.entries(localStorage).filter(([key]) => key.startsWith(PREFIX)).sort();
  props.value = JSON.stringify(Object.fromEntries(own.map(([key, text]) => [key.slice(PREFIX.length), text])));
}

watch("value", () => {
  for (const [name, text] of Object.entries(JSON.parse(props.value))) localStorage.setItem(PREFIX + name, text);
  read();
});
addEventListener("storage", read);
read();
