// Keeps a page up to date: it asks for the page's own address again, and changes only what differs.
//
// It polls, and holds no connection open. A browser has six connections to a host, so streams
// would starve the seventh tab. The server needs to remember nothing, so it may restart.
//
// The page says what it wants with these attributes:
//   data-live      on <main>: "fast" or "slow". Without it the page is left alone.
//   data-part      a piece with a version. The server sends it only if it has another.
//   data-decision  a form that must hold still while the pointer is on it.
//   data-follow    while this is at the foot of the window, it is kept there as the page grows.
// An element that the server has dropped is kept while it is in use, and marked data-gone.

const PAUSE_MS = { fast: 150, slow: 1000 };
const TIMEOUT_MS = 15000;
// Longer than it takes to notice that a button has moved.
const SETTLE_MS = 500;
// These belong to the person, once the element is on the page.
const THEIRS = new Set(["open", "data-settling", "data-sent"]);

const main = document.querySelector("main");

function isEdited(field) {
  if (field.type === "checkbox" || field.type === "radio") return field.checked !== field.defaultChecked;
  return field.value !== field.defaultValue;
}

function isInUse(node) {
  if (!(node instanceof Element)) return false;
  const selection = getSelection();
  return (
    node.contains(document.activeElement) ||
    (!selection.isCollapsed && node.contains(selection.anchorNode)) ||
    [...node.querySelectorAll("input, textarea")].some(isEdited)
  );
}

function keyOf(node) {
  return node.id ? `${node.nodeName}#${node.id}` : node.nodeName;
}

// For each new child, the old one that it continues, if any. Ids pair up, and the rest go by order.
function pair(olds, news) {
  const byKey = new Map();
  for (const old of olds.toReversed()) {
    if (!byKey.has(keyOf(old))) byKey.set(keyOf(old), []);
    byKey.get(keyOf(old)).push(old);
  }
  return news.map((fresh) => byKey.get(keyOf(fresh))?.pop());
}

function updateText(old, text) {
  if (old.data === text) return;
  // Appending keeps a selection, where replacing would not.
  if (text.startsWith(old.data)) old.appendData(text.slice(old.length));
  else old.data = text;
}

function updateAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !THEIRS.has(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !THEIRS.has(name)) old.setAttribute(name, value);
  }
}

function updateChildren(parent, olds, news) {
  const partners = pair(olds, news);
  const staying = new Set(partners);
  let next = olds[0] ?? null;
  for (const old of olds) {
    if (staying.has(old)) continue;
    if (isInUse(old)) old.dataset.gone = "";
    else {
      if (old === next) next = old.nextSibling;
      old.remove();
    }
  }
  news.forEach((fresh, index) => {
    const old = partners[index];
    if (!old) return parent.insertBefore(fresh, next);
    // An element that is moved loses its focus, so those that are in the way move instead.
    while (next && next !== old) {
      const inTheWay = next;
      next = next.nextSibling;
      if (staying.has(inTheWay)) inTheWay.remove();
    }
    if (old === next) next = old.nextSibling;
    else parent.insertBefore(old, next);
    update(old, fresh);
  });
}

function update(old, fresh) {
  if (!(old instanceof Element)) return updateText(old, fresh.data);
  if (fresh.hasAttribute("data-unchanged") || old.isEqualNode(fresh)) return;
  updateAttributes(old, fresh);
  updateChildren(old, [...old.childNodes], [...fresh.childNodes]);
}

// Update only what comes after `held`, since nothing there can move it.
function updateAfter(held, old, fresh) {
  if (old === held || fresh.hasAttribute("data-unchanged")) return;
  const olds = [...old.childNodes];
  const news = [...fresh.childNodes];
  const position = olds.findIndex((child) => child.contains(held));
  const partner = pair(olds, news).indexOf(olds[position]);
  if (partner < 0) return held.toggleAttribute("data-gone", true);
  updateAfter(held, olds[position], news[partner]);
  updateChildren(old, olds.slice(position + 1), news.slice(partner + 1));
}

function decisionTops() {
  const forms = [...main.querySelectorAll("[data-decision]")];
  return new Map(forms.map((form) => [form, Math.round(form.getBoundingClientRect().top)]));
}

// A form that has just appeared or moved takes no click, which was meant for something else.
function settle(form) {
  form.dataset.settling = "";
  clearTimeout(form.settling);
  form.settling = setTimeout(() => delete form.dataset.settling, SETTLE_MS);
}

function isFollowing() {
  const atFoot = scrollY + innerHeight >= document.documentElement.scrollHeight - 4;
  return atFoot && scrollY > 0 && main.querySelector("[data-follow]") && getSelection().isCollapsed;
}

// Returns whether all of the page was taken in.
function show(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  const fresh = page.querySelector("main");
  // On a touch screen, the last thing touched counts as hovered for good.
  const held = matchMedia("(hover: none)").matches ? null : main.querySelector("[data-decision]:hover");
  const [tops, wasFollowing] = [decisionTops(), isFollowing()];
  document.title = page.title;
  if (held) updateAfter(held, main, fresh);
  else update(main, fresh);
  if (wasFollowing && !held) scrollTo(scrollX, document.documentElement.scrollHeight);
  for (const [form, top] of decisionTops()) if (tops.get(form) !== top) settle(form);
  return !held && !main.querySelector("[data-gone]");
}

function report(state) {
  document.body.dataset.connection = state;
  for (const notice of document.querySelectorAll("#connection [data-when]")) {
    notice.hidden = notice.dataset.when !== state;
  }
}

let shown = null;

async function refresh() {
  const parts = [...main.querySelectorAll("[data-part]")].map((part) => part.dataset.part);
  let response, html;
  try {
    response = await fetch(location.href, {
      headers: { "Purra-Live": parts.join(" ") || "none" },
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    html = await response.text();
  } catch {
    return "disconnected";
  }
  if (response.status === 401 || response.status === 403) return "refused";
  if (response.status >= 500) return "failing";
  if (html !== shown) shown = show(html) ? html : null;
  return "live";
}

// After the person has acted, the result is fetched at once.
let hasActed = false;
let endPause = () => {};
document.addEventListener("acted", () => {
  hasActed = true;
  endPause();
});

async function pause(milliseconds) {
  if (!hasActed) await new Promise((resolve) => setTimeout((endPause = resolve), milliseconds));
  hasActed = false;
}

function visible() {
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

async function keepLive() {
  let pace = "fast";
  let tookMs = 0;
  while (main.dataset.live) {
    // A page that is slow to make is asked for less often, so that it cannot keep the server busy.
    await pause(Math.max(PAUSE_MS[pace], Math.min(tookMs / 2, 2000)));
    while (document.hidden) await visible();
    const began = performance.now();
    const state = await refresh();
    report(state);
    pace = state === "live" ? main.dataset.live : "slow";
    tookMs = performance.now() - began;
  }
}

keepLive();
