// Keeps the page up to date by changing only what differs, so that scrolling, typing and open lists carry on.
const PATIENCE_MS = 15000;
// A click follows the release of the button, and on a touch screen it can follow late.
const CLICK_MS = 400;

const main = document.querySelector("main");
let pressed = false;
let releasedAt = -Infinity;

function say(id, shown) {
  document.getElementById(id).hidden = !shown;
}

function selecting() {
  return !getSelection().isCollapsed && main.dataset.refresh !== "0";
}

function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(document.importNode(fresh, true));
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.nodeName === "FORM") return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  fresh.childNodes.forEach((child, place) => {
    if (place < olds.length) update(olds[place], child);
    else old.append(document.importNode(child, true));
  });
  for (const extra of olds.slice(fresh.childNodes.length)) extra.remove();
}

// When rows move, the focus must stay with its link, or Enter would open another job.
function show(fresh) {
  const link = document.activeElement.closest("main a");
  const address = link?.getAttribute("href");
  update(main, fresh);
  if (!link || (link.isConnected && link.getAttribute("href") === address)) return;
  const moved = [...main.querySelectorAll("a")].find((each) => each.getAttribute("href") === address);
  if (moved) moved.focus({ preventScroll: true });
  else link.blur();
}

async function refresh() {
  if (!document.hidden && !selecting()) {
    try {
      const answer = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      // The link under a pressed button must still be there when it is released.
      if (!pressed && performance.now() - releasedAt > CLICK_MS && !selecting()) show(page.querySelector("main"));
      say("stale", false);
    } catch {
      say("stale", true);
    }
  }
  schedule();
}

function schedule() {
  const seconds = Number(main.dataset.refresh);
  if (seconds) setTimeout(refresh, 1000 * seconds);
}

function release() {
  if (pressed) [pressed, releasedAt] = [false, performance.now()];
}

addEventListener("pointerdown", () => (pressed = true));
// A menu, or another window, can take the release.
for (const event of ["pointerup", "pointercancel", "contextmenu", "blur"]) addEventListener(event, release);
addEventListener("pointermove", (event) => event.buttons || release());
document.addEventListener("selectionchange", () => say("paused", selecting()));
schedule();
