// The filters live in the address, as tags such as "#veto=no_leak&split=holdout", so that Back and links restore them.
const [list, find, shown, clear] = ["cases", "find", "shown", "clear"].map((id) => document.getElementById(id));
const selects = [...document.querySelectorAll(".controls select")];
const cases = [...document.querySelectorAll(".case")].map((row) => ({ row, tags: row.dataset.tags.split(" ") }));

const chosenTags = () => selects.map((select) => select.value).filter(Boolean);
const hasTags = (entry, tags) => tags.every((tag) => entry.tags.includes(tag));

// Far down the list, a case's body waits in a <template>, as a JSON string of markup. Users' text in it is already escaped.
function waitingBody(row) {
  const waiting = row.querySelector("template");
  if (!waiting) return null;
  const body = document.createElement("template");
  body.innerHTML = JSON.parse(waiting.content.textContent);
  return body.content;
}

function build(row) {
  row.querySelector("template")?.replaceWith(waitingBody(row));
}

// What came from the case, the agent or a judge. The page's own labels would match every row.
function textOf(row) {
  const texts = [...(waitingBody(row) ?? row).querySelectorAll(".text, .reason, code")];
  return [row.dataset.id, ...texts.map((text) => text.dataset.find ?? text.textContent)].join("\n");
}

// Each option counts the cases that choosing it would show, with the other filters as they are.
function count(select, found) {
  const others = selects.filter((other) => other !== select).map((other) => other.value).filter(Boolean);
  const counts = new Map();
  for (const entry of found.filter((entry) => hasTags(entry, others))) {
    for (const tag of entry.tags) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  }
  for (const option of select.querySelectorAll("[data-name]")) {
    option.textContent = `${option.dataset.name} (${counts.get(option.value) ?? 0})`;
  }
}

function filter() {
  const tags = chosenTags();
  const words = find.value.trim().toLowerCase();
  const found = words ? cases.filter((entry) => (entry.text ??= textOf(entry.row).toLowerCase()).includes(words)) : cases;
  const matching = new Set(found.filter((entry) => hasTags(entry, tags)));
  for (const entry of cases) entry.row.hidden = !matching.has(entry);
  for (const select of selects) count(select, found);
  for (const group of list.querySelectorAll(".rows")) {
    group.style.setProperty("--rows", group.querySelectorAll(".case:not([hidden])").length);
  }
  shown.textContent = matching.size;
}

function address() {
  const words = find.value ? [new URLSearchParams({ find: find.value })] : [];
  return "#" + ([...chosenTags(), ...words].join("&") || "all");
}

function restore() {
  const tags = location.hash.slice(1).split("&");
  for (const select of selects) {
    select.value = [...select.options].find((option) => tags.includes(option.value))?.value ?? "";
  }
  find.value = new URLSearchParams(location.hash.slice(1)).get("find") ?? "";
  filter();
}

if (list) {
  for (const select of selects) select.addEventListener("change", () => (location.hash = address()));
  clear.addEventListener("click", () => (location.hash = "all"));
  find.addEventListener("input", () => {
    // Each key that is typed would otherwise be a step to go back through.
    history.replaceState(null, "", address());
    filter();
  });
  for (const link of document.querySelectorAll('a[href^="#"]')) {
    // After the link is followed, so that Back returns to where it was.
    link.addEventListener("click", () => setTimeout(() => list.scrollIntoView()));
  }
  list.addEventListener("toggle", (event) => build(event.target), { capture: true });
  addEventListener("beforeprint", () => list.querySelectorAll(":is(.violation, .worse, .broken):not([hidden])").forEach(build));
  addEventListener("hashchange", restore);
  addEventListener("pageshow", restore);
}
