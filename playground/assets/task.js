// The Task tab's fields. Its value is a JSON list of them, each with its `name`, `text` and `placeholder`.
const list = element.querySelector(".task-fields");
const fields = () => [...list.querySelectorAll("textarea")].map(({ name, value, placeholder }) => ({ name, text: value, placeholder }));

function draw() {
  list.replaceChildren(...JSON.parse(props.value).map(({ name, text, placeholder }) => {
    const label = document.createElement("label");
    label.append(
      Object.assign(document.createElement("span"), { textContent: name }),
      Object.assign(document.createElement("textarea"), { name, placeholder, value: text, dir: "auto" }),
    );
    return label;
  }));
}

element.addEventListener("input", () => (props.value = JSON.stringify(fields())));
element.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && trigger("submit"));
watch("value", () => props.value !== JSON.stringify(fields()) && draw());
draw();
