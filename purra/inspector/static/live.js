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

// On a touch screen, the last thing touched counts as hovered for good.
function canHover() {
  return !matchMedia("(hover: none)").matches;
}

// A finger gives no warning, so any decision in sight may be about to be tapped.
function mayBeTapped(element) {
  if (canHover() || !element.matches("[data-decision]")) return false;
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

function isInUse(node) {
  if (!(node instanceof Element)) return false;
  const selection = getSelection();
  return (
    node.contains(document.activeElement) ||
    mayBeTapped(node) ||
    (!selection.isCollapsed && node.contains(selection.anchorNode)) ||
    [...node.querySelectorAll("input, textarea")].some(isEdited)
  );
}

// A form's `id` property is its field of that name, if it has one.
function keyOf(node) {
  return node instanceof Element && node.hasAttribute("id") ? `${node.nodeName}#${node.getAttribute("id")}` : null;
}

// For each new child, the place of the old one that it continues, or -1. Those with ids pair up.
// Any other takes the next of its kind, if that puts no paired element out of order.
function pair(olds, news) {
  const wanted = new Set(news.map(keyOf));
  const places = new Map(olds.map((old, place) => [keyOf(old), place]));
  let from = 0;

  function find(fresh) {
    if (keyOf(fresh)) return places.get(keyOf(fresh)) ?? -1;
    for (let place = from; place < olds.length; place++) {
      const key = keyOf(olds[place]);
      if (!key && olds[place].nodeName === fresh.nodeName) return place;
      if (key ? wanted.has(key) : !(fresh instanceof Element)) break;
    }
    return -1;
  }

  return news.map((fresh) => {
    const place = find(fresh);
    from = Math.max(from, place + 1);
    return place;
  });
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

function keepForNow(element) {
  element.toggleAttribute("data-gone", true);
  // The part around it is no longer as the server sent it, so it must be sent again.
  element.closest("[data-part]")?.removeAttribute("data-part");
}

// An element that is moved loses its focus, so one is moved only if the order has changed.
function updateChildren(parent, olds, news) {
  const places = pair(olds, news);
  let reached = -1;
  news.forEach((fresh, index) => {
    const old = olds[places[index]];
    if (places[index] > reached) reached = places[index];
    else parent.insertBefore(old ?? fresh, olds[reached + 1] ?? null);
    if (old) update(old, fresh);
  });
  const paired = new Set(places);
  for (const old of olds.filter((_, place) => !paired.has(place))) {
    if (isInUse(old)) keepForNow(old);
    else old.remove();
  }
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
  const partner = pair(olds, news).indexOf(position);
  if (partner < 0) return keepForNow(held);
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
  const held = canHover() && main.querySelector("[data-decision]:hover");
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
