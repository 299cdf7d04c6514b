// Sends the forms that act. The page is not left, so a refusal loses nothing that was typed.
//
//   data-forms        holds one or more forms, and the line where a refusal is shown.
//   data-keyed        a form that is sent with a key, so that sending it twice adds nothing.
//   data-confirm      on a button: a question to ask first.
//   data-enter-sends  on a text field: Enter sends, and Shift+Enter begins a new line.

const KEY = "purra-key";
const TOAST_MS = 4000;

// Signing in hands over the key for acting. See access.py.
if (location.hash.startsWith("#key=")) {
  localStorage.setItem(KEY, location.hash.slice("#key=".length));
  history.replaceState(null, "", location.pathname + location.search);
}

const toast = document.body.appendChild(Object.assign(document.createElement("p"), { id: "toast", role: "status" }));
let toastTimer;

function say(message, tone) {
  clearTimeout(toastTimer);
  toast.textContent = message;
  toast.className = message ? `notice ${tone}` : "";
  if (tone === "good") toastTimer = setTimeout(() => say(""), TOAST_MS);
}

toast.addEventListener("click", () => say(""));

function scrollToFoot() {
  scrollTo(scrollX, document.documentElement.scrollHeight);
}

if (document.querySelector(".chat")) scrollToFoot();

const messageKeys = new WeakMap();

function keyFor(form, text) {
  if (messageKeys.get(form)?.text !== text) {
    const digits = [...crypto.getRandomValues(new Uint8Array(20))].map((byte) => (byte % 16).toString(16));
    messageKeys.set(form, { text, key: digits.join("") });
  }
  return messageKeys.get(form).key;
}

async function post(address, fields) {
  try {
    const response = await fetch(address, {
      method: "POST",
      headers: { "Content-Type": "application/json", "Purra-Key": localStorage.getItem(KEY) ?? "" },
      body: JSON.stringify(fields),
    });
    if (response.status === 413) return { message: "That is too long to send from here." };
    return { ok: response.ok, ...(await response.json()) };
  } catch {
    return { message: "No answer came, so this may or may not have been recorded. Check that ar ui is running, and try again." };
  }
}

function showRefusal(group, form, reply) {
  if (reply.text) form.elements.text.value = reply.text;
  const line = group.querySelector(".refusal");
  if (!line?.isConnected) return say(reply.message, "bad");
  line.textContent = reply.message;
  // live.js keeps what has the focus, even if it no longer waits.
  if (!group.contains(document.activeElement)) line.focus();
}

function finish(group, form, fields, reply) {
  messageKeys.delete(form);
  say(reply.message ?? "", "good");
  if (group.matches("[data-decision]")) {
    // Let live.js take the card away, and put the keyboard on the next thing to do.
    for (const other of group.querySelectorAll("form")) other.reset();
    delete group.dataset.decision;
    getSelection().removeAllRanges();
    (group.nextElementSibling ?? document.querySelector(".composer textarea") ?? document.querySelector("main")).focus({ preventScroll: true });
  } else if (form.elements.text) {
    // Keep whatever has been typed since it was sent.
    const field = form.elements.text;
    if (field.value.startsWith(fields.text)) field.value = field.value.slice(fields.text.length);
    scrollToFoot();
  } else {
    document.querySelector("main").focus({ preventScroll: true });
  }
  document.dispatchEvent(new Event("acted"));
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  const group = form.closest("[data-forms]") ?? form;
  const question = event.submitter?.dataset.confirm;
  if ("sent" in group.dataset || (question && !confirm(question))) return;
  const fields = Object.fromEntries(new FormData(form, event.submitter));
  if ("keyed" in form.dataset) fields.key = keyFor(form, fields.text);
  group.dataset.sent = "";
  group.querySelector(".refusal")?.replaceChildren();
  const reply = await post(form.action, fields);
  if (reply.go) return location.assign(reply.go);
  if (!(reply.ok && group.matches("[data-decision]"))) delete group.dataset.sent;
  if (reply.ok) finish(group, form, fields, reply);
  else showRefusal(group, form, reply);
});

// The first click of a double click may have put another button under the second.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return say("");
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  // A phone's keyboard has no Shift+Enter.
  if (event.target.matches("[data-enter-sends]") && !matchMedia("(pointer: coarse)").matches) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

// The Back button may bring back a page whose form had just been sent.
addEventListener("pageshow", () => {
  for (const group of document.querySelectorAll("[data-sent]")) delete group.dataset.sent;
});
