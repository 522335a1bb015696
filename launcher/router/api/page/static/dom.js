// Views describe elements with `h`, and `render` changes the document to match.
//
// An element that is still wanted is kept, and with it the focus, a selection, a scroll position and an open <details>.
// A string only ever becomes a text node or an attribute's value, so nothing from the server is read as markup.

const SVG = "http://www.w3.org/2000/svg";
// Control characters, and the marks that reverse the text around them.
const UNPRINTABLE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const descriptions = new WeakMap(); // by node, what it was last made to match

/**
 * Beside attributes, `props` may hold handlers such as `onclick`, a `style` object, and a `key`, which tells siblings
 * of one tag apart. A child is a description, a string, a number or a list; false, null and "" are left out.
 */
export function h(tag, props, ...children) {
  return { tag, props: props ?? {}, children };
}

export function render(parent, ...children) {
  const wanted = byIdentity(flatten(children), (description) => description);
  const existing = byIdentity([...parent.childNodes], (node) => descriptions.get(node));
  for (const [identity, node] of existing) {
    if (!wanted.has(identity)) node.remove(); // first, since a node that had to move past it would lose the focus
  }
  let next = parent.firstChild;
  for (const [identity, description] of wanted) {
    const node = existing.get(identity) ?? create(description, parent);
    update(node, description);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export function byId(id) {
  return document.getElementById(id);
}

function flatten(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (typeof child === "object" ? child : { tag: "#text", props: {}, text: printable(`${child}`) }));
}

function printable(text) {
  return text.replace(UNPRINTABLE, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

function byIdentity(items, describe) {
  const counts = new Map();
  const found = new Map();
  for (const item of items) {
    const description = describe(item);
    const kind = `${description?.tag} ${description?.props.key ?? ""}`;
    const earlier = counts.get(kind) ?? 0;
    counts.set(kind, earlier + 1);
    found.set(`${earlier} ${kind}`, item);
  }
  return found;
}

function create({ tag }, parent) {
  if (tag === "#text") return document.createTextNode("");
  return tag === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
}

function update(node, description) {
  const before = descriptions.get(node)?.props ?? {};
  descriptions.set(node, description);
  if (description.tag === "#text") {
    updateText(node, description.text);
    return;
  }
  for (const name of Object.keys({ ...before, ...description.props })) {
    if (name !== "key" && before[name] !== description.props[name]) setProp(node, name, description.props[name]);
  }
  render(node, description.children);
}

function updateText(node, text) {
  if (text === node.data) return;
  if (text.startsWith(node.data))
    node.appendData(text.slice(node.length)); // this keeps a selection in a stream
  else node.data = text;
}

function setProp(element, name, value) {
  if (name.startsWith("on")) element[name] = value ?? null;
  else if (name === "style")
    Object.assign(element.style, value); // the page's policy forbids the attribute
  else if (value === undefined || value === null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value);
}
