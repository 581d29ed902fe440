// Holds the text of its tab's open editor, for the buttons that act on it.
element.closest("[role=tabpanel]").addEventListener("draft", ({ target }) => (props.value = JSON.stringify(target.value)));
