// Text from the user, the model and the server reaches the page only as text nodes.

export const $ = (id) => document.getElementById(id);

// Children that are false, null or empty are left out.
export function element(tag, attributes, children = []) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) if (child) made.append(child);
  return made;
}

export const div = (name, ...children) => element("div", { class: name }, children);
export const bar = (value, max) => element("progress", { value, max });
export const copyButton = () => element("button", { type: "button", class: "copy" }, ["Copy"]);

// Makes the children of `parent`, after the first `kept`, like `nodes`. What has not changed
// stays in place, so a selection, a click or the focus outlasts a redraw.
export function patch(parent, nodes, kept = 0) {
  const fresh = nodes.filter(Boolean).map((node) => (node instanceof Node ? node : new Text(node)));
  const old = [...parent.childNodes].slice(kept);
  fresh.forEach((node, index) => {
    if (old[index]) patchNode(old[index], node);
    else parent.append(node);
  });
  for (const node of old.slice(fresh.length)) node.remove();
}

function patchNode(old, node) {
  if (old.isEqualNode(node)) return;
  if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
    old.appendData(node.data.slice(old.length));
  } else if (old.cloneNode().isEqualNode(node.cloneNode())) {
    patch(old, [...node.childNodes]);
  } else {
    old.replaceWith(node);
  }
}

// `navigator.clipboard` is missing from a page that a phone reads over plain HTTP.
export function copy(text) {
  const focused = document.activeElement;
  const field = element("textarea", { class: "unseen", readonly: "" }, [text]);
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return copied;
}
