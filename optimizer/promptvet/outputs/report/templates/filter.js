// The filters live in the address, as tags such as "#veto=no_leak&split=holdout", so that Back and links restore them.
const [list, find, shown, clear] = ["cases", "find", "shown", "clear"].map((id) => document.getElementById(id));
const selects = [...document.querySelectorAll(".controls select")];
const cases = [...document.querySelectorAll(".case")].map((row) => ({ row, tags: row.dataset.tags.split(" ") }));

const chosenTags = () => selects.map((select) => select.value).filter(Boolean);

// Far down the list, a case's body waits in a <template>, as a JSON string of markup. Users' text in it is already escaped.
function waitingMarkup(row) {
  const waiting = row.querySelector("template");
  return waiting && JSON.parse(waiting.content.textContent);
}

function build(row) {
  const markup = waitingMarkup(row);
  if (markup) row.querySelector("template").outerHTML = markup;
}

function textOf(row) {
  const markup = waitingMarkup(row);
  if (!markup) return row.textContent;
  const escapes = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&#34;": '"', "&#39;": "'" };
  return row.firstElementChild.textContent + markup.replace(/<[^>]*>|&#?\w+;/g, (match) => escapes[match] ?? "");
}

function filter() {
  const tags = chosenTags();
  const words = find.value.trim().toLowerCase();
  const hasWords = (entry) => (entry.text ??= textOf(entry.row).toLowerCase()).includes(words);
  for (const entry of cases) {
    const hasTags = tags.every((tag) => entry.tags.includes(tag));
    entry.row.hidden = !(hasTags && (!words || hasWords(entry)));
  }
  for (const group of list.querySelectorAll(".rows")) {
    group.style.setProperty("--rows", group.querySelectorAll(".case:not([hidden])").length);
  }
  shown.textContent = cases.filter((entry) => !entry.row.hidden).length;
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
