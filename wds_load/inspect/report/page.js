// The report's header and its panels of text.
const brief = (number) =>
  number < 1e5 ? whole(number) : number.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });

function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["", ..."KMGTP"][power]}B`;
}

function drawHeader() {
  const about = Object.entries(data.about).map(([name, value]) => `${name}: ${value}`);
  byId("name").textContent = data.name;
  byId("about").textContent = [...about, counted(data.shards, "shard")].join(" · ");
  const rejected = make("button", "", whole(data.rejects.total));
  rejected.onclick = () => byId("rejects").parentElement.scrollIntoView();
  const scope = data.selected ? " in the whole build" : "";
  for (const [name, value, classes] of [
    ["samples", whole(data.samples)],
    ["tokens", whole(data.tokens)],
    ["images", whole(data.images)],
    ["stored", size(data.bytes)],
    ["text loss", percent(data.text_loss_share), "loss"],
    ["image loss", percent(data.visual_loss_share), "drawn"],
    ...(data.truncated ? [[`truncated${scope}`, whole(data.truncated), "warning"]] : []),
    ...(data.rejects.total ? [[`rejected rows${scope}`, rejected, "warning"]] : []),
  ]) {
    byId("figures").append(make("div", classes, make("dt", "", name), make("dd", "", value)));
  }
  byId("notice").append(...data.caveats.map((caveat) => make("p", "notice", caveat)));
}

function fillPanel(id, children) {
  byId(id).append(...children);
  byId(id).parentElement.hidden = !children.length;
}

function drawPairs(id, pairs) {
  fillPanel(id, pairs.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));
}

// Rejects and notices: each kind with its count and the rows that are listed.
function drawKinds(id, totalId, { total, kinds, more }) {
  const drawn = kinds.map(({ kind, count, examples }) => {
    const items = examples.map(([place, text]) => make("li", "", make("code", "", place), text));
    return make("div", "", make("h3", "", kind, make("small", "", whole(count))), make("ul", "", ...items));
  });
  fillPanel(id, [...drawn, ...drawNotes(more ? [`Not shown here: ${counted(more, "more kind")}.`] : [])]);
  byId(totalId).textContent = whole(total) + (data.selected ? " in the whole build, not only in this selection" : "");
}

function drawCommand() {
  byId("command").textContent = data.command;
  byId("command").hidden = byId("command-note").hidden = !data.command;
  byId("no-command").hidden = Boolean(data.command);
  for (const id of ["sources", "settings"]) byId(id).parentElement.open = !data.command;
  byId("sources").after(...drawNotes(data.more_sources ? [`Not shown here: ${counted(data.more_sources, "more file")}.`] : []));
}

function searchRejects() {
  const query = byId("reject-search").value.trim().toLowerCase();
  const rows = [...byId("rejects").querySelectorAll("li")];
  for (const row of rows) {
    const kind = row.closest("div").querySelector("h3").firstChild;
    const texts = [kind, ...row.childNodes].map((node) => node.textContent.toLowerCase());
    row.hidden = !texts.some((text) => text.includes(query));
  }
  const found = query ? `Matches: ${whole(rows.filter((row) => !row.hidden).length)}. ` : "";
  const { total } = data.rejects;
  const rest = `Only ${whole(rows.length)} of the ${whole(total)} are listed. A finished dataset's rejects.jsonl has all.`;
  byId("rejects-listed").textContent = found + (rows.length < total ? rest : "");
}

drawHeader();
drawTasks();
drawLengths();
drawKeys();
drawGallery();
drawKinds("rejects", "rejected", data.rejects);
byId("reject-search").oninput = searchRejects;
searchRejects();
drawCommand();
drawKinds("notices", "noticed", data.notices);
for (const id of ["left_out", "columns", "layout", "sources", "settings"]) drawPairs(id, data[id]);
for (const [name, source] of data.templates) {
  byId("template").append(make("details", "", make("summary", "", name), make("pre", "scrolls", source)));
}
