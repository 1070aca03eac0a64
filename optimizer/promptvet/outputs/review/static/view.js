// Draws the page. Text goes in only as text nodes, so nothing in a case can become markup.

import { attachmentsView } from "./attachments.js";

const WORDS = JSON.parse(document.querySelector("#words").textContent);
const KEY_NAMES = { ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };
const ANSWERS = ["expected", "rubric", "answer", "output", "output_1", "output_2"];
const WARNINGS = ["doubt", "diagnosis", "proposer"];
const MAX_NAMED = 10;

export const words = () => WORDS[document.documentElement.lang];
export const say = (text, figures) => text.replace(/\{(\w+)\}/g, (_, name) => figures[name]);
export const undecided = (cards) => cards.filter((card) => !card.state);
const stateWord = (state) => words().states[state] ?? words().actions[state];
const wordFor = (section, key) => (Object.hasOwn(section, key) ? section[key] : key);

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const withCode = (text) => text.split("`").map((piece, number) => (number % 2 ? make("code", {}, piece) : piece));

// A command is a button and its key: { name, text, key, run }, and whether it is `chosen` or `disabled`.
function button({ name, text, key, run, chosen, disabled }) {
  // The second half of a double click would decide the next card unread.
  const onclick = (event) => {
    if (event.detail < 2 || event.target.closest(".moves")) run();
  };
  const node = make("button", { type: "button", onclick, disabled: Boolean(disabled) });
  node.append(key ? make("kbd", {}, KEY_NAMES[key] ?? (key.length > 1 ? key : key.toUpperCase())) : "", text);
  node.dataset.action = name;
  if (chosen !== undefined) node.ariaPressed = chosen;
  // A click leaves the focus where it is, so that Space scrolls, and repeats no decision.
  node.onmousedown = (event) => event.preventDefault();
  return node;
}

function header(page, commands) {
  const tabs = commands.tabs.map((tab) => {
    const node = button(tab);
    node.append(make("span", { className: "count" }, String(undecided(page.queues[tab.name].cards).length)));
    return node;
  });
  const title = make("h1", {}, words().title, make("span", {}, page.name));
  return [title, make("nav", {}, tabs), make("div", { className: "tools" }, commands.tools.map(button))];
}

function shown(field) {
  if (!field.parts.length) return make("div", { className: field.text ? "text" : "text blank", dir: "auto" }, field.text || words().blank);
  const lines = field.parts.map(([speaker, text]) => [
    make("dt", {}, wordFor(words().speakers, speaker)),
    make("dd", { className: "text", dir: "auto" }, text),
  ]);
  return make("dl", {}, lines.flat());
}

function editor(field, page) {
  const { edits } = page;
  // The browser completes a label as it is typed, which serves where there are too many for the digits.
  const labels = field.role === "expected" ? page.queues[page.queue].labels : [];
  const list = labels.length && make("datalist", { id: "labels" }, labels.map((value) => make("option", { value })));
  const box = make(list ? "input" : "textarea", { className: "box", name: field.name, value: field.text, dir: "auto" });
  if (list) box.setAttribute("list", list.id);
  // Read back, since a text box changes line ends.
  const original = box.value;
  box.value = edits.get(field.name) ?? original;
  box.rows = Math.min(12, box.value.split("\n").length + Math.floor(box.value.length / 80));
  box.oninput = () => {
    if (box.value === original) edits.delete(field.name);
    else edits.set(field.name, box.value);
    // Its choices were for the old text.
    if (page.error?.why === "new_label") {
      page.error = null;
      fill("#alert", []);
    }
  };
  const differs = page.error?.why === "changed" && box.value !== original;
  return [box, list, differs && make("p", { className: "faint text" }, say(words().in_the_file, { text: original }))];
}

function fieldView(field, page) {
  const isEdited = page.edits && field.editable;
  const title = make("h2", {}, words().roles[field.role] ?? field.name);
  const className = `field ${field.role ?? "other"}`;
  return make(isEdited ? "label" : "section", { className }, title, isEdited ? editor(field, page) : shown(field));
}

function note([kind, text]) {
  const className = WARNINGS.includes(kind) ? "note warning" : "note";
  return make("p", { className }, make("b", {}, words().notes[kind]), text && make("span", { className: "text" }, text));
}

function cardView(card, page, commands) {
  const always = (field) => (page.edits && field.editable) || field.role?.startsWith("output") || field.role === "answer";
  const fields = card.fields.filter((field) => field.text || always(field));
  const views = (wanted) => fields.filter((field) => ANSWERS.includes(field.role) === wanted).map((field) => fieldView(field, page));
  const kind = card.notes.find(([name]) => name === "kind");
  const labels = commands.labels.length && make("div", { className: "labels" },
    make("h2", {}, words().relabel), commands.labels.map(button));
  const node = make("article", {},
    make("div", { className: "about" },
      make("span", { id: "case" }, card.id),
      make("span", {}, card.place),
      kind && make("span", {}, wordFor(words().kinds, kind[1])),
      card.isGone && make("b", { id: "gone" }, words().gone),
      card.state && make("b", { id: "state" }, stateWord(card.state))),
    views(false),
    attachmentsView(card),
    make("div", { className: "answers" }, views(true)),
    card.notes.filter((cardNote) => cardNote !== kind).map(note),
    labels);
  node.dataset.state = card.state;
  return node;
}

function ending(page, listing) {
  const text = listing.cards.length ? words().then[page.queue] : words().empty[page.queue];
  const problem = page.queue === "answers" && page.label_problem;
  return make("article", { id: "end" },
    listing.cards.length && make("h2", {}, words().finished),
    problem ? make("pre", {}, problem) : make("p", {}, withCode(text)),
    listing.cards.length && listing.command && make("pre", {}, listing.command));
}

function main(page, commands) {
  const listing = page.queues[page.queue];
  const { cards } = listing;
  const card = cards[page.at];
  const left = undecided(cards).length;
  const lost = undecided(page.overwritten).map(({ id }) => id);
  const notices = [
    lost.length && say(words().overwritten, { cases: lost.slice(0, MAX_NAMED).join(", ") + (lost.length > MAX_NAMED ? ", …" : "") }),
    page.open_elsewhere.length && say(words().open_elsewhere, { files: page.open_elsewhere.join(", ") }),
    listing.withheld && say(words().withheld, { count: listing.withheld }),
    listing.known_failures && say(words().known_failures, { count: listing.known_failures }),
  ];
  const position = card && `${say(words().position, { number: page.at + 1, count: cards.length })} · ${say(words().left, { count: left })}`;
  return [
    ...notices.filter(Boolean).map((text) => make("p", { className: "note warning" }, text)),
    card && make("div", { className: "task" }, make("p", {}, words().task[page.queue]), make("span", { id: "position" }, position)),
    cards.length && make("progress", { max: cards.length, value: cards.length - left }),
    card ? cardView(card, page, commands) : ending(page, listing),
  ];
}

function errorView(error, choices) {
  const text = say(words().errors[error.why], error);
  return make("div", {}, make("p", {}, text), error.detail && make("pre", {}, error.detail), choices.map(button));
}

const fill = (selector, nodes) => document.querySelector(selector).replaceChildren(...nodes.filter(Boolean));

export function drawStatus(page) {
  document.querySelector("main").ariaBusy = page.saves > 0;
  const status = document.querySelector("#status");
  const last = page.last === "undo" ? words().undone : page.last && say(words().saved, { what: stateWord(page.last) });
  if (status) status.textContent = page.saves ? words().saving : last;
}

export function draw(page, commands) {
  fill("#alert", [page.error && errorView(page.error, commands.dismiss)]);
  if (!page.queues) return;
  const { name: typingIn, selectionStart, selectionEnd } = document.activeElement;
  document.title = `${words().title} · ${page.name}`;
  fill("header", header(page, commands));
  fill("main", main(page, commands));
  fill("footer", [
    make("div", { className: "decisions" }, commands.decisions.map(button)),
    make("div", { className: "moves" }, make("span", { id: "status", role: "status" }), commands.moves.map(button)),
  ]);
  drawStatus(page);
  const box = [...document.querySelectorAll(".box")].find((textBox) => textBox.name === typingIn);
  box?.focus();
  box?.setSelectionRange(selectionStart, selectionEnd);
}
