// Changes the page in place, so that a selection, the focus and the scroll position outlive each update.

// Makes an element. A child that is a string becomes a text node, so users' text is never read as HTML.
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(made.style, value);
    else if (value !== false) made.setAttribute(name, value === true ? "" : value);
  }
  made.append(...children.filter(Boolean));
  return made;
}

const keyOf = (node) => node.dataset?.key;

// Gives `parent` these children, and keeps each node that it has already. An element with a `data-key` is recognised
// by that, wherever it is. Any other is recognised by its place.
export function show(parent, ...children) {
  const wanted = children.filter(Boolean).map((child) => (typeof child === "string" ? new Text(child) : child));
  const wantedKeys = new Set(wanted.map(keyOf));
  const byKey = new Map();
  for (const node of [...parent.childNodes].filter(keyOf)) {
    if (wantedKeys.has(keyOf(node))) byKey.set(keyOf(node), node);
    else node.remove();
  }
  wanted.forEach((fresh, index) => {
    const inPlace = parent.childNodes[index] ?? null;
    const isAlike = inPlace?.nodeName === fresh.nodeName && !keyOf(inPlace);
    const kept = keyOf(fresh) ? byKey.get(keyOf(fresh)) : isAlike && inPlace;
    if (kept) update(kept, fresh);
    if (kept !== inPlace) parent.insertBefore(kept || fresh, inPlace);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (node.getAttribute(name) === fresh.getAttribute(name)) continue;
    // The page's security policy forbids the style attribute, but not the same styles through the CSSOM.
    if (name === "style") node.style.cssText = fresh.style.cssText;
    else if (fresh.hasAttribute(name)) node.setAttribute(name, fresh.getAttribute(name));
    else node.removeAttribute(name);
  }
  show(node, ...fresh.childNodes);
}

export function hasSelectionIn(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}
