const [find, kind, split, shown] = ["find", "kind", "split", "shown"].map((id) => document.getElementById(id));
const cases = [...document.querySelectorAll(".case")];

function filter() {
  const words = find.value.toLowerCase();
  for (const each of cases) {
    const fits = ["", each.dataset.kind].includes(kind.value) && ["", each.dataset.split].includes(split.value);
    each.hidden = !(fits && each.textContent.toLowerCase().includes(words));
  }
  shown.textContent = cases.filter((each) => !each.hidden).length;
}

for (const control of cases.length ? [find, kind, split] : []) control.addEventListener("input", filter);
