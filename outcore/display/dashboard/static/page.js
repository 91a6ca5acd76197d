// Polls the JSON route and redraws in place, or draws the state that a report holds.
// Users' text is only ever set as textContent.

const POLL_MILLISECONDS = 500;
const PATIENCE_MILLISECONDS = 5000;
const MOST_WORKERS = 64;
const MOST_STAGES = 12;
const STATES = { ".": "zero", w: "waiting", r: "running", d: "done", s: "resumed" };
const LOST = "The process that started this run has left the cluster.";
const RESUME = "The same call or command resumes it.";

const count = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const rounded = (number) => count(Number(number.toPrecision(3)));

function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  if (minutes < 1) return `${whole} s`;
  if (minutes < 60) return `${minutes} min ${whole % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function fill(element, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const field = element.querySelector(`[data-text=${name}]`);
    if (field.textContent !== text) field.textContent = text; // keeps a selection alive
  }
}

// Gives `parent` one child for each item, reusing the children that it has.
function showAll(parent, template, items, keyOf, show) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, position) => {
    const key = String(keyOf(item));
    const child = old.get(key) ??
      document.getElementById(template).content.firstElementChild.cloneNode(true);
    old.delete(key);
    child.dataset.key = key;
    if (parent.children[position] !== child) {
      parent.insertBefore(child, parent.children[position] ?? null);
    }
    show(child, item, position);
  });
  old.forEach((child) => child.remove());
}

function showStage(figure, stage, side) {
  const { done, resumed, waiting, running } = stage.tiles;
  const tally = `${count(done + resumed)} of ${counted(done + resumed + waiting + running, "tile")}`;
  const rank = stage.shades ? `, median rank ${count(stage.median_rank)}` : "";
  const shape = stage.shape.map(count).join(" × ") || "scalar";
  fill(figure, { name: `${stage.number} ${stage.name}`, shape, tally: tally + rank });

  const canvas = figure.querySelector("canvas");
  const rows = stage.map.length, columns = stage.map[0].length;
  const cell = Math.max(2, Math.min(28, Math.floor(side / Math.max(rows, columns))));
  const gap = cell > 4 ? 1 : 0, scale = Math.ceil(devicePixelRatio);
  canvas.width = columns * cell * scale;
  canvas.height = rows * cell * scale;
  canvas.style.width = `${columns * cell}px`;
  canvas.title = Object.entries(stage.tiles).map(([state, n]) => `${count(n)} ${state}`).join(", ");
  const pen = canvas.getContext("2d"), theme = getComputedStyle(document.documentElement);
  pen.scale(scale, scale);
  for (const [letter, state] of Object.entries(STATES)) {
    pen.fillStyle = theme.getPropertyValue(`--${state}`);
    stage.map.forEach((row, y) => [...row].forEach((each, x) => {
      if (each !== letter) return;
      pen.globalAlpha = stage.shades && state === "done" ? 0.19 + 0.09 * stage.shades[y][x] : 1;
      pen.fillRect(x * cell, y * cell, cell - gap, cell - gap);
    }));
  }
}

function showWorker(row, worker, run) {
  const planned = run.planned.peak_memory;
  const full = Math.max(worker.limit || run.memory_budget, worker.memory, planned);
  const limit = worker.limit ? ` of ${size(worker.limit)}` : "";
  fill(row, { name: `worker ${worker.name}`, memory: size(worker.memory) + limit });
  row.querySelector(".used").style.width = `${100 * worker.memory / full}%`;
  row.querySelector(".used").classList.toggle("over", worker.memory > planned);
  row.querySelector(".planned").style.left = `${100 * planned / full}%`;
}

function showTimes(row, stage) {
  const spent = Object.entries(stage.measured_seconds).map(([name, time]) => [name, duration(time)]);
  const name = `${stage.number} ${stage.name}`, planned = duration(stage.planned_seconds);
  fill(row, { name, planned, ...Object.fromEntries(spent) });
}

function describeTrouble(run) {
  const { lost_workers, restarted_tasks, retries } = run.measured;
  const faults = [
    lost_workers && `${counted(lost_workers, "worker")} lost`,
    restarted_tasks && `${counted(restarted_tasks, "task")} restarted`,
    retries && `${counted(retries, "I/O error")} retried`,
  ].filter(Boolean);
  const resumes = run.resumable ?? (run.output && ["lost", "cancelled"].includes(run.status));
  return [
    run.status === "lost" ? LOST : run.error,
    resumes && !run.error?.includes("again to resume") && RESUME,
    faults.join(", "),
  ].filter(Boolean).join("\n");
}

function showRun(card, run, isNewest, workers) {
  const { planned, measured } = run, isRunning = run.status === "running";
  const opens = String(isNewest || isRunning || run.status === "failed");
  if (card.dataset.opens !== opens) card.open = opens === "true"; // or else the user's choice stays
  Object.assign(card.dataset, { opens, status: run.status });
  card.querySelector("progress").value = run.fraction;
  const hidden = run.stage_count > run.stages.length && run.stages.length === MOST_STAGES;
  fill(card, {
    title: run.title,
    status: run.status,
    headline: `${Math.floor(100 * run.fraction)}% in ${duration(measured.seconds)}` +
      (run.waiting ? `, ${run.waiting}` : ""),
    origin: [run.output, run.started && `started ${new Date(run.started).toLocaleString()}`]
      .filter(Boolean).join(" · "),
    error: describeTrouble(run),
    verdict: run.verdict?.text ?? "",
    left: isRunning && !run.waiting ? duration(Math.max(1, run.seconds_left)) : "–",
    elapsed: `planned: ${duration(planned.seconds)} in all`,
    gigaflops: rounded(run.flops_per_second / 1e9),
    flops: `${rounded(measured.flops / 1e9)} of ${rounded(planned.flops / 1e9)} GFLOP`,
    readRate: `${size(run.read_bytes_per_second)}/s`,
    read: `${size(measured.bytes_read)} of ${size(planned.bytes_read)}`,
    writeRate: `${size(run.written_bytes_per_second)}/s`,
    written: `${size(measured.bytes_written)} of ${size(planned.bytes_written)}`,
    tasks: `${count(measured.tasks)} of ${count(planned.tasks)}`,
    resumed: `${counted(run.tiles.resumed, "tile")} resumed`,
    shownStages: hidden ? `${run.stages.length} of ${run.stage_count} stages` : "",
    peak: `Planned peak${isRunning ? " (the mark)" : ""}: ${size(planned.peak_memory)}. ` +
      (measured.peak_memory ? `Sampled by tasks: ${size(measured.peak_memory)}.` : ""),
  });
  if (!card.open) return;
  // A map's size follows its stage's share of the work.
  const work = run.stages.reduce((sum, stage) => sum + stage.planned_seconds, 0);
  const side = (stage) => Math.max(90, 290 * Math.sqrt(work && stage.planned_seconds / work));
  showAll(card.querySelector(".stages"), "stage", run.stages, (stage) => stage.number,
    (figure, stage) => showStage(figure, stage, side(stage)));
  card.querySelector(".times").hidden = !run.verdict;
  showAll(card.querySelector("tbody"), "times", run.stages, (stage) => stage.number, showTimes);
  showAll(card.querySelector(".workers"), "worker", isRunning ? workers : [], (each) => each.name,
    (row, worker) => showWorker(row, worker, run));
}

function showRuns(runs, workers) {
  showAll(document.getElementById("runs"), "run", runs, (run) => run.id,
    (card, run, position) => showRun(card, run, position === 0, workers));
}

async function poll() {
  const notice = document.getElementById("notice");
  try {
    const reply = await fetch("outcore.json", { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
    const { runs, workers, has_dashboard } = await reply.json();
    notice.textContent = counted(workers.length, "worker") + (runs.length ? "" : ", no runs yet");
    if (workers.length > MOST_WORKERS) {
      workers.sort((a, b) => b.memory - a.memory).length = MOST_WORKERS;
    }
    document.getElementById("dask").hidden = !has_dashboard;
    showRuns(runs, workers);
  } catch (error) {
    notice.textContent = "The scheduler does not answer. This is the last that it said.";
    console.warn(error);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

const saved = document.getElementById("state");
if (saved) {
  const { runs, outcore } = JSON.parse(saved.textContent);
  document.getElementById("json").remove();
  document.getElementById("notice").textContent = `A report by version ${outcore}. It does not update.`;
  showRuns(runs, []);
} else {
  poll();
}
