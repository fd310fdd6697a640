// The whole page is built from nodes and text. Nothing is parsed as HTML, so users' keys stay text.
//
// A view builds fresh nodes at each poll, and patch copies what differs into the page. Nodes that stay
// keep the keyboard's focus and the user's selection.

export const byId = (id) => document.getElementById(id);

// html makes an element from a name such as "li" or "span.dot.good". A plain object among the children
// gives attributes, and children that are false, null, undefined or empty are left out.
export function html(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  return fill(node, children);
}

export const svg = (tag, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), children);

function fill(node, children) {
  for (const child of children.flat(Infinity).filter(Boolean)) {
    if (child.constructor !== Object) node.append(child);
    else for (const [name, value] of Object.entries(child)) node.setAttribute(name, value);
  }
  return node;
}

// patch makes the children of parent like the given nodes. A child is reused for a node with the same
// tag and data-key. A child with an update method draws itself, and is only given the new node.
export function patch(parent, ...children) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const old of parent.childNodes) spare.set(identity(old), [...(spare.get(identity(old)) ?? []), old]);
  const wanted = [...fill(new DocumentFragment(), children).childNodes].map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    if (old) copy(fresh, old);
    return old ?? fresh;
  });
  for (const old of [...spare.values()].flat()) old.remove();

  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node takes the focus from it, so the nodes before it are moved instead.
    if (node.contains(document.activeElement)) next = node;
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function copy(fresh, old) {
  if (old.update) return old.update(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patch(old, ...fresh.childNodes);
}
