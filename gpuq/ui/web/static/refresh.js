// Swaps in a fresh copy of the page's body, which keeps the scroll position and never flashes.
const PATIENCE_MS = 15000;

function schedule() {
  const seconds = Number(document.querySelector("main").dataset.refresh);
  if (seconds) setTimeout(refresh, 1000 * seconds);
}

// Replacing the body would lose the user's text selection or keyboard focus.
function inUse() {
  return !getSelection().isCollapsed || document.querySelector("main :focus-visible");
}

async function refresh() {
  if (!document.hidden && !inUse()) {
    const stale = document.getElementById("stale");
    try {
      const answer = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      document.querySelector("main").replaceWith(document.adoptNode(page.querySelector("main")));
      stale.hidden = true;
    } catch {
      stale.hidden = false;
    }
  }
  schedule();
}

schedule();
