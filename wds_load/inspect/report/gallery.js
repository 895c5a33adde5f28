// The gallery and its controls. Their state is kept in the address, so Back and Reload restore it.
const CONTROLS = ["search", "task", "split"];
// A card's text, without the labels that the page puts on images.
const SEARCHED = ".title :is(b, code), .origin, .columns span, .tokens :is(.text, .control, .ids), .caption";

// A card's searched text, with its text nodes and where each starts in it.
function textOf(element) {
  const nodes = [];
  let text = "";
  for (const part of element.querySelectorAll(SEARCHED)) {
    if (!part.closest(".tokens")) text += "\n";
    for (const walk = document.createTreeWalker(part, NodeFilter.SHOW_TEXT); walk.nextNode(); ) {
      nodes.push({ node: walk.currentNode, start: text.length });
      text += walk.currentNode.data;
    }
  }
  return { text, nodes };
}

function rangesOf(pattern, { text, nodes }) {
  const ranges = [];
  for (const match of text.matchAll(pattern)) {
    const [range, end] = [new Range(), match.index + match[0].length];
    const first = nodes.findLast((entry) => entry.start <= match.index);
    const last = nodes.findLast((entry) => entry.start < end);
    range.setStart(first.node, Math.min(match.index - first.start, first.node.length));
    range.setEnd(last.node, end - last.start);
    // One letter may match a hundred thousand times.
    if (ranges.push(range) === 50) break;
  }
  return ranges;
}

// The match in each box of tokens comes into that box's view, and the very first onto the screen.
function showMatches(ranges) {
  const boxes = new Set();
  for (const range of ranges) {
    const tokens = range.startContainer.parentElement.closest(".tokens");
    if (tokens && !boxes.has(tokens)) reveal(tokens, range.getClientRects()[0]);
    boxes.add(tokens);
  }
  const below = ranges[0]?.getClientRects()[0].bottom - innerHeight * 0.8;
  if (below > 0) scrollBy(0, below);
}

function drawElsewhere(query) {
  const isOwnId = (sample) => [sample.id, sample.source.id, sample.source.pid].includes(query);
  const quoted = `'${query.replaceAll("'", "'\\''")}'`;
  const wanted = /^[0-9a-f]{24}$/.test(query) ? query : `--row-id=${quoted}`;
  byId("elsewhere").hidden = !query || data.gallery.some(isOwnId) || data.gallery.length === data.samples;
  byId("elsewhere").replaceChildren(
    `The search covers only the gallery's ${whole(data.gallery.length)} of ${counted(data.samples, "sample")}. `,
    "To see any other by its id, run ",
    make("code", "", `wds-inspect show DATASET ${wanted}`),
  );
}

function drawGallery() {
  const cards = data.gallery.map((sample) => {
    const element = byId("gallery").appendChild(drawSample(sample));
    return { sample, element, ...textOf(element) };
  });
  const tasks = new Map(data.gallery.map((sample) => [sample.task_number, sample.task]));
  byId("task").append(...[...tasks].sort((a, b) => a[0] - b[0]).map(([number, name]) => new Option(name, number)));
  byId("split").append(...SPLITS.filter((s) => data.gallery.some((c) => c.split === s)).map((s) => new Option(s)));

  // Hides the cards that do not pass, and returns the ranges of text that match.
  function filter() {
    const [query, task, split] = CONTROLS.map((id) => byId(id).value.trim());
    const literal = query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "[\\s↵]+");
    const pattern = new RegExp(literal, "gi");
    const ranges = cards.flatMap((card) => {
      const chosen = ["", `${card.sample.task_number}`].includes(task) && ["", card.sample.split].includes(split);
      const own = chosen && query ? rangesOf(pattern, card) : [];
      card.element.hidden = !chosen || (query !== "" && !own.length);
      return own;
    });
    window.CSS.highlights?.set("match", new Highlight(...ranges));
    const shown = cards.filter((card) => !card.element.hidden).length;
    byId("count").textContent = `${whole(shown)} of ${whole(data.samples)}`;
    byId("nothing").hidden = shown > 0;
    drawElsewhere(query);
    return ranges;
  }

  function restore() {
    const saved = new URLSearchParams(location.hash.slice(1));
    for (const id of CONTROLS) byId(id).value = saved.get(id) ?? "";
    filter();
  }

  for (const id of CONTROLS) {
    byId(id).oninput = () => {
      const ranges = filter();
      if (byId("samples").getBoundingClientRect().top < 0) byId("samples").scrollIntoView();
      showMatches(ranges);
      const set = CONTROLS.map((name) => [name, byId(name).value]).filter(([, value]) => value);
      history.replaceState(null, "", `#${new URLSearchParams(set)}`);
    };
  }
  onhashchange = restore;
  restore();
}
