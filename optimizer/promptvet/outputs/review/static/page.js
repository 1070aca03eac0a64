// The review page's state, and the commands that keys and buttons run. `view.js` draws the page.
// A card is one row of a case file or label file, and a queue is a list of cards. `server.py` lists the API's routes.

import { draw, drawStatus, say, undecided, words } from "./view.js";

const QUEUES = ["drafts", "imports", "suspects", "answers"];
const KEYS = {
  approve: "a", reject: "r", keep: "k", pass: "p", fail: "f", first: "1", second: "2", tie: "t",
  solved: "p", partly: "h", failed: "f",
};
const EDITED_BY = { drafts: "approve", imports: "approve", suspects: "correct" };
const MAX_NUMBERED_LABELS = 9;
const MAX_LABELS = 100;
const MAX_LABEL_CHARS = 80;
const CHECK_EVERY_MS = 2000;

// The server undoes only this tab's decisions. The name outlasts a reload, but is not there for a duplicate to copy.
const TAB = sessionStorage.getItem("tab") ?? crypto.randomUUID();
const takeName = () => sessionStorage.removeItem("tab");
takeName();
window.addEventListener("pageshow", takeName);
window.addEventListener("pagehide", () => sessionStorage.setItem("tab", TAB));

// `at` is past the last card when a queue is done. `edits` is set while editing, and `isWaiting` while the card
// on the screen may be replaced. `saves` counts the requests under way, and `last` is what was done last.
// `overwritten` has the decided cards that something else has since made undecided.
const page = { queues: null, queue: null, at: 0, edits: null, error: null, isWaiting: false, saves: 0, last: "", overwritten: [] };
const cards = () => page.queues[page.queue].cards;
const current = () => cards()[page.at];
const show = () => draw(page, commands());

async function request(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response, reply;
  try {
    response = await fetch(`api/${path}?tab=${TAB}&lang=${document.documentElement.lang}`, options);
    reply = await response.json();
  } catch {
    if (!response || response.ok) throw { why: "unreachable" };
    // A command that was started again on the same port has another link.
    if (response.status === 403) throw { why: "restarted" };
    throw { why: "mistake", detail: `${response.status} ${response.statusText}` };
  }
  if (!response.ok) throw reply;
  return reply;
}

// Requests go one at a time, so that they are saved in the order of the keys.
let lastRequest = Promise.resolve();
function inTurn(work) {
  page.saves += 1;
  drawStatus(page);
  lastRequest = lastRequest.then(work).catch((error) => {
    Object.assign(page, { error, last: "" });
    show();
  }).finally(() => {
    page.saves -= 1;
    drawStatus(page);
  });
}

// For work after which another card is shown: until then, no key may decide the one on the screen.
let waits = 0;
function waitFor(work) {
  waits += 1;
  page.isWaiting = true;
  inTurn(async () => {
    try {
      await work();
    } finally {
      waits -= 1;
      page.isWaiting = waits > 0;
    }
    show();
  });
}

function goTo(at) {
  page.at = at;
  window.scrollTo(0, 0);
}

function goToUndecided(from) {
  const left = undecided([...cards().slice(from), ...cards()]);
  goTo(left.length ? cards().indexOf(left[0]) : cards().length);
}

// The card that has `wanted`'s very content. Among equal rows, it is the one in the same place, if there is one.
function unchanged(wanted, among) {
  const equal = among.filter((card) => card.key === wanted.key);
  return equal.find((card) => card.row === wanted.row) ?? equal[0];
}

const textOf = (card, ...roles) => card.fields.find((field) => roles.includes(field.role))?.text;
const inputOf = (card) => textOf(card, "input", "turns");

// The card that `wanted` has become, now that another program has changed it. A line number proves nothing, and nor
// does an id alone, as ids get renumbered. So it must have both the id and the input, and no other card may fit.
function changedFrom(wanted, before, after) {
  const onlyIn = (these, those) => {
    const keys = new Set(those.map((card) => card.key));
    return these.filter((card) => !keys.has(card.key) && inputOf(card) === inputOf(wanted));
  };
  if (onlyIn(before, after).length !== 1) return undefined;
  return onlyIn(after, before).find((card) => card.id === wanted.id);
}

// Returns the undecided cards of `state` that the page has shown as decided, such as those a spreadsheet saved over.
function overwrittenIn(state) {
  const name = (card) => JSON.stringify([card.id, textOf(card, "output", "output_1")]);
  return QUEUES.flatMap((queue) => {
    const before = page.queues?.[queue].cards ?? [];
    const wereOpen = new Set(undecided(before).filter((card) => !card.wasDecided).map(name));
    const wereDecided = new Set(before.filter((card) => card.state || card.wasDecided).map(name));
    return undecided(state.queues[queue].cards).filter((card) => wereDecided.has(name(card)) && !wereOpen.has(name(card)));
  });
}

// Shows the state of the files, at `card` or else at the first undecided one. `undone` is a card just taken back.
function showState(state, queue, card, undone) {
  page.overwritten = overwrittenIn(state).filter((lost) => lost !== undone);
  for (const lost of page.overwritten) lost.wasDecided = true;
  if (page.overwritten.length) page.last = "";
  Object.assign(page, state);
  page.queue = queue ?? QUEUES.find((name) => undecided(page.queues[name].cards).length) ?? QUEUES[0];
  if (card) goTo(cards().indexOf(card));
  else goToUndecided(0);
}

async function load(queue, undone) {
  const state = await request("state");
  const card = undone && unchanged(undone, state.queues[queue].cards);
  showState(state, queue, card, card);
}

// Brings the page up to date with other programs and tabs, unless the person is busy here or elsewhere.
// An error is left for their next decision to report, as a file may be broken for a moment while it is being saved.
let isChecking = false;
async function checkForChanges() {
  const isBusy = () => !page.queues || page.saves || page.edits || page.error || !document.hasFocus();
  if (isChecking || isBusy()) return;
  isChecking = true;
  try {
    const before = lastRequest;
    if ((await request("revision")).revision === page.revision) return;
    const state = await request("state");
    if (isBusy() || lastRequest !== before) return;
    const card = current();
    const after = state.queues[page.queue].cards;
    const same = card && unchanged(card, after);
    const { scrollY } = window;
    showState(state, page.queue, same ?? (card && changedFrom(card, cards(), after)));
    // A key that was meant for the old card must not decide the new one.
    if (card && !same) page.error = { why: "replaced" };
    show();
    if (same) window.scrollTo(0, scrollY);
  } catch (error) {
    if (!error.why) throw error;
  } finally {
    isChecking = false;
  }
}

const goneError = (card) => ({ why: "gone", detail: `${card.id} · ${card.place}` });

// Shows a card that no longer fits its file as it now is, and returns the error to report. If it is gone while it is
// being edited, the old card stays on the screen with the typing. Its key fits no other row, so saving it is refused.
async function refresh(queue, card) {
  const state = await request("state");
  const after = state.queues[queue].cards;
  const found = unchanged(card, after) ?? changedFrom(card, page.queues[queue].cards, after);
  const hasField = (name) => found.fields.some((field) => field.name === name);
  if (page.edits && !(found && [...page.edits.keys()].every(hasField))) {
    card.isGone = true;
    return { why: "gone_while_editing" };
  }
  showState(state, queue, found);
  return found ? { why: "changed" } : goneError(card);
}

async function save(queue, card, action, edits, adds_label = false) {
  const saved = await request("decide", { queue, key: card.key, row: card.row, action, edits, adds_label });
  Object.assign(page, { can_undo: true, last: saved.state });
  card.wasDecided = false;
  if (adds_label) page.revision = null;
  return saved;
}

// The next card comes at once. If the save fails, the page goes back to this one and says why.
function decide(action, edits = {}) {
  const [queue, card, before] = [page.queue, current(), current().state];
  card.state = action;
  page.can_undo = true;
  goToUndecided(page.at + 1);
  inTurn(() => save(queue, card, action, edits).then((saved) => {
    // A later decision on this card may be waiting, and has already set its state.
    Object.assign(card, saved, card.state !== action && { state: card.state });
    if (card === current() && !page.edits) show();
  }, (error) => {
    card.state = before;
    page.last = "";
    // Only the first failure is reported. A later card stays undecided, and so comes up again.
    if (page.error) return show();
    const isInView = !page.edits && queue === page.queue;
    page.error = isInView || error.why !== "changed" ? error : goneError(card);
    if (isInView) goTo(Math.max(0, cards().indexOf(card)));
    if (isInView && error.why === "changed") waitFor(async () => (page.error = await refresh(queue, card)));
    // The agent's answer is no known label. The editor has the ways to go on.
    if (isInView && error.why === "new_label") page.edits = new Map(Object.entries(edits));
    show();
  }));
}

// The editor stays open until the save has worked, so that no typing is lost.
function saveEdits(addsLabel) {
  const [queue, card] = [page.queue, current()];
  waitFor(async () => {
    try {
      Object.assign(card, await save(queue, card, EDITED_BY[queue], Object.fromEntries(page.edits), addsLabel), { isGone: false });
    } catch (error) {
      throw error.why === "changed" ? await refresh(queue, card) : error;
    }
    Object.assign(page, { edits: null, error: null });
    goToUndecided(page.at + 1);
  });
}

// Whether the likeliest edit is a new label, as there are too many for the digit keys. They may be too many, for the
// number of cases, to count as labels.
function labelMustBeTyped() {
  const { labels, digits } = page.queues[page.queue];
  const isShort = (text) => text && text.length <= MAX_LABEL_CHARS && !text.includes("\n");
  const answers = new Set(cards().map((card) => textOf(card, "expected")).filter(isShort));
  if (labels.length) return labels.length > Object.keys(digits).length;
  return answers.size > MAX_NUMBERED_LABELS && answers.has(textOf(current(), "expected"));
}

function edit() {
  page.edits = new Map();
  show();
  const answer = page.queue === "suspects" ? document.querySelector(".answers .box") : labelMustBeTyped() && document.querySelector(".expected .box");
  const box = answer || document.querySelector(".box");
  box?.focus();
  if (answer) box.select();
  else box?.setSelectionRange(box.value.length, box.value.length);
}

function undo() {
  waitFor(async () => {
    // The decision that it was meant for may have failed meanwhile.
    if (page.error) return;
    const undone = await request("undo", {});
    await load(undone.queue, undone);
    page.last = "undo";
  });
}

function command(name, key, run, more = {}) {
  const guarded = () => {
    // After an error, keys typed ahead must not decide a card that nobody has read.
    const isBlocked = page.error && !page.edits && !["dismiss", "language"].includes(name);
    if (isBlocked || more.disabled || (page.isWaiting && !["undo", "dismiss", "language", ...QUEUES].includes(name))) return;
    run();
    show();
  };
  return { name, key, run: guarded, text: words().actions[name], ...more };
}

function decisions(card, expect) {
  if (page.edits) {
    const cancel = () => {
      Object.assign(page, { edits: null, error: null });
      if (card.isGone) waitFor(() => load(page.queue));
    };
    // While there is an error, Esc closes that, and keeps the typing.
    const cancelKey = page.error ? null : "Escape";
    return [command(`save_${EDITED_BY[page.queue]}`, "Ctrl+Enter", () => saveEdits()), command("cancel", cancelKey, cancel)];
  }
  if (!card) {
    const next = QUEUES.find((name) => undecided(page.queues[name].cards).length);
    const text = say(words().go_on, { queue: words().queues[next] });
    return next ? [command("go_on", "Enter", () => waitFor(() => load(next)), { text })] : [];
  }
  const plain = card.actions.filter((action) => action !== "correct");
  const choices = plain.map((action) => command(action, KEYS[action] ?? action, () => decide(action), { chosen: card.state === action }));
  if (card.actions.includes("approve")) choices.splice(1, 0, command("edit", "e", edit));
  if (page.queue === "suspects") choices.push(command("edit", "e", edit, { text: words().actions.correct }));
  if (card.suggestion) choices.push(command("take", "t", () => expect(card.suggestion)));
  return choices;
}

// The ways to go on from a label that is none of the known ones. Adding it has no key, so that no haste adds a typo.
function labelChoices(expected) {
  const { error } = page;
  if (error?.why !== "new_label" || !page.edits) return [];
  const choice = (name, key, label) => command(name, key, () => {
    page.edits.set(expected.name, label);
    saveEdits(name === "add_label");
  }, { text: say(words().actions[name], error) });
  return [error.close && choice("use_label", "Enter", error.close), choice("add_label", null, error.label)].filter(Boolean);
}

function commands() {
  const dismiss = command("dismiss", "Escape", () => (page.error = null));
  if (!page.queues) return { dismiss: [] };
  const card = current();
  const expected = card?.fields.find((field) => field.role === "expected" && field.editable);
  const expect = (text) => decide(EDITED_BY[page.queue], { [expected.name]: text });
  const { labels: known, digits } = page.queues[page.queue];
  const labels = expected?.text && !page.edits && known.length <= MAX_LABELS ? known : [];
  const disabled = Boolean(page.edits);
  const switchTo = (name) => () => waitFor(() => load(name));
  // Most projects import no logs, and so have no tab for them.
  const tabs = QUEUES.filter((name) => name !== "imports" || name === page.queue || page.queues[name].cards.length);
  const following = tabs[(tabs.indexOf(page.queue) + 1) % tabs.length];
  const translate = () => {
    document.documentElement.lang = document.documentElement.lang === "zh" ? "en" : "zh";
    // The server words this one.
    if (page.label_problem) page.revision = null;
  };
  return {
    dismiss: page.error ? [...labelChoices(expected), dismiss] : [],
    tabs: tabs.map((name) => command(name, name === following ? "q" : null, switchTo(name),
      { text: words().queues[name], chosen: name === page.queue, disabled })),
    tools: [command("language", "l", translate, { text: words().other_language })],
    decisions: decisions(card, expect),
    labels: labels.map((text) => command("label", Object.keys(digits).find((digit) => digits[digit] === text),
      () => expect(text), { text, chosen: text === expected.text })),
    moves: page.edits ? [] : [
      command("undo", "u", undo, { disabled: !page.can_undo }),
      command("back", "ArrowLeft", () => goTo(page.at - 1), { disabled: page.at === 0 }),
      command("skip", "ArrowRight", () => goTo(page.at + 1), { disabled: page.at >= cards().length - Boolean(undecided(cards()).length) }),
    ],
  };
}

function keyOf(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.altKey) return null;
  if (event.ctrlKey || event.metaKey) return key === "Enter" ? "Ctrl+Enter" : key === "z" && !event.shiftKey ? "u" : null;
  return key;
}

document.addEventListener("keydown", (event) => {
  // These keys belong to an input method. Safari ends the composition before the last of them, which only 229 tells.
  if (event.isComposing || event.keyCode === 229) return;
  const key = keyOf(event);
  if (page.edits && !["Ctrl+Enter", "Enter", "Escape"].includes(key)) return;
  if (key === "Enter" && event.target.closest("button")) return;
  const pressed = key && Object.values(commands()).flat().find((candidate) => candidate.key === key);
  if (!pressed) return;
  event.preventDefault();
  // A key that is held down moves through the cards, but decides only one.
  if (!event.repeat || key.startsWith("Arrow")) pressed.run();
});

window.addEventListener("beforeunload", (event) => {
  if (page.saves || page.edits?.size) event.preventDefault();
});

window.addEventListener("focus", checkForChanges);
setInterval(checkForChanges, CHECK_EVERY_MS);

waitFor(() => load());
