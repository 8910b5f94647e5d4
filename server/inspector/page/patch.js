// Brings the page up to date in place, so that what is scrolled, focused or typed stays so.

export function patch(parent, children) {
  const focused = document.activeElement.getAttribute("href");
  update(parent, children);
  if (focused && focused !== document.activeElement.getAttribute("href")) { // its row has moved
    parent.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

function update(parent, children) {
  children.forEach((fresh, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) copy(old, fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function copy(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return void (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // the page's policy refuses the attribute
    else old.setAttribute(name, value);
  }
  update(old, [...fresh.childNodes]);
}
