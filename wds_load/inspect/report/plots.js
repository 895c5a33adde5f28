// The table of tasks and the histogram of lengths. Every number is printed.
const SPLITS = ["train", "validation", "test"];

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const row = (tag, ...cells) => make("tr", "", ...cells.map((cell) => (cell.tagName ? cell : make(tag, "", cell))));

function drawTasks() {
  const splits = SPLITS.filter((name) => name in data.splits);
  const most = Math.max(...data.tasks.map((task) => task.samples));
  const rows = data.tasks.map((task) => {
    const samples = bar(splits.map((split) => [split, task[split]]));
    samples.style.width = `max(6px, ${(100 * task.samples) / most}%)`;
    const shares = [task.text_targets, task.visual_targets].map((targets) => percent(targets / task.tokens));
    const name = make("th", "", make("span", "name", task.name), samples);
    return row("td", name, ...splits.map((split) => whole(task[split])), brief(task.tokens), ...shares);
  });
  const head = row("th", "task", ...splits, "tokens", "text loss", "image loss");
  byId("task-count").textContent = whole(data.task_count);
  byId("tasks").append(make("thead", "", head), make("tbody", "", ...rows));
  byId("splits").append(...splits.map((split) => make("span", `key ${split}`, `${split} ${whole(data.splits[split])}`)));
}

function drawLengths() {
  const all = data.lengths.histogram;
  const bins = all.filter((bin) => !bin.beyond);
  const beyond = all.find((bin) => bin.beyond);
  const most = Math.max(...all.map((bin) => bin.samples));
  const marks = ["min", "median", "p99", "max"];
  byId("percentiles").textContent = marks.map((m) => `${m} ${whole(data.lengths[m])}`).join(" · ");

  const range = (bin) => (bin.end - bin.start > 1 ? `${whole(bin.start)} to ` : "") + whole(bin.end - 1);
  function column(bin) {
    const filled = make("i");
    filled.style.height = bin.samples ? `max(2px, ${(100 * bin.samples) / most}%)` : 0;
    return titled(make("div", "", filled), `${range(bin)} tokens: ${counted(bin.samples, "sample")}`);
  }
  function tick(axis, side, share, value) {
    byId(axis).appendChild(make("span", "", brief(value))).style[side] = `${100 * share}%`;
  }
  byId("lengths").append(...bins.map(column));
  const width = bins[0].end - bins[0].start;
  const every = bins.length > 25 ? 10 : bins.length > 10 ? 5 : bins.length > 5 ? 2 : 1;
  bins.forEach((bin, place) => (bin.start / width) % every || tick("axis", "left", place / bins.length, bin.start));
  for (const count of new Set([0, Math.round(most / 2), most])) tick("scale", "bottom", count / most, count);

  byId("beyond").hidden = byId("outliers").hidden = !beyond;
  if (beyond) {
    byId("beyond").append(column(beyond), make("span", "", "beyond"));
    byId("outliers").textContent = `Beyond the axis: ${counted(beyond.samples, "sample")} of ${range(beyond)} tokens.`;
  }
  const counts = all.map((bin) => row("td", make("th", "", range(bin)), whole(bin.samples)));
  byId("bins").append(make("thead", "", row("th", "tokens", "samples")), make("tbody", "", ...counts));
}
