// Keeps the Rig page's figures fresh, in place, and says so when they are not.
"use strict";

const PERIOD_MS = 1000 * document.currentScript.dataset.seconds;
const OLD_MS = 3 * PERIOD_MS;
const PATIENCE_MS = 30000;
const TYPING_MS = 150;
const NO_ANSWER = "The scheduler does not answer.";
const NOT_OURS = "Something else answers for the scheduler; reload the page to sign in again.";

const live = document.getElementById("rig-live");
const warning = document.getElementById("rig-stale");
const filter = document.getElementById("rig-filter");

let updatedAt = Date.now();
let trouble = "";
// When the selected figures that an update left alone were last true.
let heldSince = null;
let request = null;
let timer = null;

async function fetchFigures(signal) {
  // A proxy whose sign-in has expired redirects, refuses, or answers 200 with its form.
  const reply = await fetch("rig/live" + location.search, {signal, redirect: "manual"});
  if (reply.status >= 500) return {trouble: NO_ANSWER};
  const parsed = new DOMParser().parseFromString(await reply.text(), "text/html");
  const figures = parsed.getElementById(live.id);
  return reply.ok && figures ? {figures} : {trouble: NOT_OURS};
}

function show(figures) {
  const selection = getSelection();
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  let isHolding = false;
  function beforeNodeMorphed(old, fresh) {
    if (old === filter || old.isEqualNode(fresh)) return false;
    // New text would take the selection away from under whoever is copying it.
    const isSelected = old.nodeType === Node.TEXT_NODE && range?.intersectsNode(old);
    isHolding ||= isSelected;
    return !isSelected;
  }
  // What the reader has opened or resized stays so.
  const beforeAttributeUpdated = (name, element) =>
    name !== "open" && !(name === "style" && element.matches("#rig-work, #rig-scroll"));
  Idiomorph.morph(live, figures, {callbacks: {beforeNodeMorphed, beforeAttributeUpdated}});
  heldSince = isHolding ? heldSince ?? updatedAt : null;
}

async function update() {
  clearTimeout(timer);
  timer = null;
  request?.abort();
  const own = request = new AbortController();
  if (!document.hidden) {
    const limit = setTimeout(() => own.abort(), PATIENCE_MS);
    const answer = await fetchFigures(own.signal).catch(() => ({trouble: NO_ANSWER}));
    clearTimeout(limit);
    if (request !== own) return;
    trouble = answer.trouble ?? "";
    timer ??= setTimeout(update, PERIOD_MS);
    if (answer.figures) {
      show(answer.figures);
      updatedAt = Date.now();
    }
    warn();
  }
}

function age(since) {
  const seconds = (Date.now() - since) / 1000;
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit}`;
}

function warn() {
  const isOld = Boolean(trouble) || Date.now() - updatedAt > OLD_MS;
  const [cause, figures] = warning.children;
  const say = (element, text) => { if (element.textContent !== text) element.textContent = text; };
  if (isOld) {
    say(cause, trouble || "Waiting for the scheduler.");
    say(figures, `These figures are ${age(updatedAt)} old.`);
  } else if (heldSince !== null) {
    say(cause, "What you have selected holds still.");
    say(figures, `It is ${age(heldSince)} old.`);
  }
  warning.hidden = !isOld && heldSince === null;
  document.body.classList.toggle("rig-is-old", isOld);
  document.title = isOld ? "(old) Dask: Rig" : "Dask: Rig";
}

// The view is kept in the address, so that it survives updates and reloads, and can be shared.
function changeView(name, values, delay = 0) {
  const url = new URL(location);
  url.searchParams.delete(name);
  for (const value of values) url.searchParams.append(name, value);
  history.replaceState(null, "", url);
  clearTimeout(timer);
  timer = setTimeout(update, delay);
}

live.addEventListener("click", event => {
  // Not the page's own links and marks, which are out of date until the last click is answered.
  const view = new URL(location).searchParams;
  const heading = event.target.closest("th");
  const link = event.target.closest("a[aria-expanded]");
  if (heading) {
    const {column} = heading.dataset;
    const [first, second] = heading.matches(".number") ? ["-", ""] : ["", "-"];
    const isSecond = (view.get("sort") ?? "Worker") === first + column;
    changeView("sort", [(isSecond ? second : first) + column]);
  } else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    const hosts = new Set(view.getAll("host"));
    if (!hosts.delete(link.textContent)) hosts.add(link.textContent);
    changeView("host", hosts);
  }
});

filter.addEventListener("input", () => {
  // A page that got shorter would scroll, and take the box from under the reader.
  const table = document.getElementById("rig-scroll");
  table.style.minHeight = `${table.offsetHeight}px`;
  changeView("filter", filter.value ? [filter.value] : [], TYPING_MS);
});

document.addEventListener("visibilitychange", update);
timer = setTimeout(update, PERIOD_MS);
setInterval(warn, 1000);
warn();
