"use strict";
// Users' text reaches the page only as text nodes and attribute values, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const SPLITS = ["train", "validation", "test"];
const DIRECTIONS = { text_to_visual: "text → image", visual_to_text: "image → text" };

const byId = (id) => document.getElementById(id);
const whole = (number) => number.toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const brief = (number) =>
  number < 1e5
    ? whole(number)
    : number.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });

function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["", ..."KMGTP"][power]}B`;
}

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children);
  return element;
}

function titled(element, title) {
  element.title = title;
  return element;
}

// Pieces are [class, amount, tooltip].
function bar(pieces) {
  const element = make("div", "bar");
  for (const [classes, amount, title] of pieces.filter((piece) => piece[1] > 0)) {
    const piece = titled(make("i", classes), title);
    piece.style.flexGrow = amount;
    element.append(piece);
  }
  return element;
}

function drawHeader() {
  const about = Object.entries(data.about).map(([name, value]) => `${name}: ${value}`);
  const shards = `${whole(data.shards)} shard${data.shards === 1 ? "" : "s"}`;
  byId("about").textContent = [...about, shards].join(" · ");
  for (const [name, value, classes] of [
    ["samples", brief(data.samples)],
    ["tokens", brief(data.tokens)],
    ["images", brief(data.images)],
    ["stored", size(data.bytes)],
    ["text loss", percent(data.text_loss_share), "loss"],
    ["image loss", percent(data.visual_loss_share), "drawn"],
  ]) {
    byId("figures").append(make("div", classes, make("dt", "", name), make("dd", "", value)));
  }
  const notice = data.units
    ? `This build is unfinished: ${whole(data.units.done)} of ${whole(data.units.total)} units are done.`
    : data.decoded
      ? ""
      : "This shard came with no tokenizer: the text is the source row's, and the rest is shown as ids.";
  byId("notice").textContent = notice;
  byId("notice").hidden = !notice;
}

function drawTasks() {
  const most = Math.max(...data.tasks.map((task) => task.samples));
  const heads = ["", "samples, by split", "", "tokens, by loss"];
  byId("tasks").append(...heads.map((head) => make("span", "head", head)));
  for (const task of data.tasks) {
    const samples = bar(SPLITS.map((s) => [s, task[s], `${s}: ${whole(task[s])} samples`]));
    samples.style.width = `max(3px, ${(100 * task.samples) / most}%)`;
    const share = (name, classes, tokens) => [classes, tokens, `${name}: ${percent(tokens / task.tokens)}`];
    // Codes that are written into the ids are text targets too, and must not be drawn twice.
    const text = task.text_targets - (data.inline_codes ? task.visual_targets : 0);
    const tokens = bar([
      share("text loss", "loss", text),
      share("generated images", "drawn", task.visual_targets),
      share("no loss", "none", task.tokens - text - task.visual_targets),
    ]);
    const name = titled(make("span", "name", task.name), task.name);
    byId("tasks").append(name, samples, make("span", "number", whole(task.samples)), tokens);
  }
  for (const split of SPLITS.filter((name) => name in data.splits)) {
    byId("splits").append(make("span", `key ${split}`, `${split} ${whole(data.splits[split])}`));
  }
}

function drawLengths() {
  const bins = data.lengths.histogram;
  const most = Math.max(...bins.map((bin) => bin.samples));
  const marks = ["min", "median", "p99", "max"];
  byId("percentiles").textContent = marks.map((m) => `${m} ${whole(data.lengths[m])}`).join(" · ");
  const width = bins[0].end - bins[0].start;
  const every = bins.length > 30 ? 10 : bins.length > 10 ? 5 : 1;
  bins.forEach((bin, place) => {
    const column = make("i");
    column.style.height = bin.samples ? `max(2px, ${(100 * bin.samples) / most}%)` : 0;
    const title = `${whole(bin.start)} to ${whole(bin.end - 1)} tokens: ${whole(bin.samples)} samples`;
    byId("lengths").append(titled(make("div", "", column), title));
    if (bins.length === 1 || (bin.start / width) % every === 0) {
      const tick = make("span", "", whole(bin.start));
      tick.style.left = `${(100 * place) / bins.length}%`;
      byId("axis").append(tick);
    }
  });
}

const lossClass = (segment) => (segment.generated ? "drawn" : segment.loss ? "loss" : "none");

function drawPicture(segment) {
  const [width, height] = segment.size;
  const what = segment.generated ? "generated" : "given";
  let picture = make("div", "blank", "no picture");
  if (segment.picture) {
    picture = make("img", segment.from_codes && height <= 512 ? "coarse" : "");
    picture.src = `data:image/webp;base64,${segment.picture}`;
    picture.alt = `a ${what} image${segment.from_codes ? ", decoded from its codes" : ""}`;
  }
  const caption = make("figcaption", "", `${what}\n${width}×${height}\n${whole(segment.span[1] - segment.span[0])} positions`);
  return make("figure", lossClass(segment), picture, caption);
}

// An image gets a line of its own, with the markers on either side of it.
function inLines(segments, pieces) {
  const isImage = (place) => segments[place]?.kind === "image";
  return pieces.flatMap((piece, place) => {
    const opens = isImage(place + 1) && segments[place].kind === "control";
    const follows = isImage(place - 2) && segments[place - 1].kind === "control";
    const atStart = place === 0 || segments[place - 1].text?.endsWith("\n");
    const endsLine = /^(\n|<\|im_end\|>$)/.test(segments[place].text);
    return [make((opens && !atStart) || (follows && !endsLine) ? "br" : "wbr"), piece];
  });
}

function drawSequence(sequence, heading) {
  const about = (s) => `tokens [${s.span.join(", ")}): ${s.loss ? "text loss" : s.generated ? "image loss" : "no loss"}`;
  const text = (s) => make("span", `${s.kind} ${lossClass(s)}`, s.text.replaceAll("\n", "↵\n"));
  const pieces = sequence.segments.map((s) => titled(s.kind === "image" ? drawPicture(s) : text(s), about(s)));
  const strip = bar(sequence.segments.map((s) => [lossClass(s), s.span[1] - s.span[0], about(s)]));
  const element = make("div", "sequence", strip, make("div", "tokens", ...inLines(sequence.segments, pieces)));
  if (heading) element.prepend(make("h3", "", `${heading}, ${whole(sequence.tokens)} tokens`));
  if (sequence.not_shown) {
    element.append(make("p", "more", `… and ${whole(sequence.not_shown)} more tokens: wds-inspect show has them all.`));
  }

  // Pointing lights a transition up; a click keeps it lit, which is all that a finger can do.
  let kept = null;
  function light(transition) {
    element.classList.toggle("pointed", transition !== null);
    pieces.forEach((piece, place) => {
      for (const end of ["source", "target"]) {
        const lit = transition !== null && transition[end].includes(place);
        piece.classList.toggle(end, lit);
        strip.children[place].classList.toggle(end, lit);
      }
    });
  }
  const buttons = sequence.transitions.map((transition) => {
    const button = make("button", "", DIRECTIONS[transition.direction]);
    button.ariaPressed = false;
    button.onpointerenter = button.onfocus = () => light(transition);
    button.onpointerleave = button.onblur = () => light(kept);
    button.onclick = () => {
      kept = kept === transition ? null : transition;
      for (const other of buttons) other.ariaPressed = other === button && kept !== null;
      light(kept);
    };
    return button;
  });
  if (buttons.length) element.append(make("div", "transitions", make("span", "more", "Transitions"), ...buttons));
  return element;
}

function drawSample(sample) {
  const pair = sample.sequences.length > 1;
  const chips = [sample.split, sample.kind].filter((name) => name !== "trajectory");
  const length = pair ? "" : ` · ${whole(sample.sequences[0].tokens)} tokens`;
  return make(
    "article",
    "",
    make("div", "title", make("b", "", sample.task), ...chips.map((c) => make("span", "chip", c)), make("code", "", sample.id)),
    make("p", "origin", sample.source + length),
    ...sample.sequences.map((sequence, side) => drawSequence(sequence, pair && ["Chosen", "Rejected"][side])),
    ...sample.captions.map((caption) => make("p", "caption", `Caption: ${caption}`)),
  );
}

function drawGallery() {
  const cards = data.gallery.map((sample) => {
    const texts = sample.sequences.map((sequence) => sequence.segments.map((s) => s.text ?? "").join(""));
    const words = [sample.id, sample.task, sample.source, ...texts, ...sample.captions].join("\n");
    return { sample, words: words.toLowerCase(), element: drawSample(sample) };
  });
  byId("gallery").append(...cards.map((card) => card.element));
  const choices = {};
  for (const key of ["task", "split"]) {
    choices[key] = [...new Set(data.gallery.map((sample) => sample[key]))].sort();
    byId(key).append(...choices[key].map((name) => new Option(name)));
  }

  function filter() {
    const query = byId("search").value.trim().toLowerCase();
    const passes = (sample, key) => {
      const place = byId(key).selectedIndex;
      return place === 0 || sample[key] === choices[key][place - 1];
    };
    for (const { sample, words, element } of cards) {
      element.hidden = !(passes(sample, "task") && passes(sample, "split") && words.includes(query));
    }
    const shown = cards.filter((card) => !card.element.hidden).length;
    byId("count").textContent = `${whole(shown)} of ${whole(data.samples)}`;
    byId("nothing").hidden = shown > 0;
  }
  for (const id of ["search", "task", "split"]) byId(id).oninput = filter;
  filter();
}

function drawPairs(id, pairs) {
  byId(id).append(...pairs.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));
  byId(id).parentElement.hidden = !pairs.length;
}

drawHeader();
drawTasks();
drawLengths();
drawGallery();
drawPairs("settings", data.settings);
drawPairs("rejects", data.rejects.map(([cause, rows]) => [cause, whole(rows)]));
byId("rejected").textContent = whole(data.rejected_rows);
