// The four plots of the last minutes.

import { h } from "../dom.js";
import { count, duration, moment, number, percent } from "../format.js";
import { PLOT_SECONDS, server } from "../monitor.js";
import { section } from "../widgets.js";

const HEIGHT = 100;
const LONGEST_STEP_SECONDS = 3; // a longer one is a gap, in which no router ran
const SHORTEST_SPAN_SECONDS = 60;

// `value` gives null where there is nothing to measure. `floor` is the least height of the scale.
const PLOTS = [
  {
    title: "Tokens a second",
    value: (load) => load.generated_per_second,
    format: number,
    note: (load) => `prompts ${number(load.prompt_per_second)}`,
    floor: 10,
  },
  {
    title: "Time to first token",
    value: (load) => (load.first_tokens ? load.first_token_seconds / load.first_tokens : null),
    format: duration,
    note: (load) => (load.first_tokens > 1 ? `mean of ${load.first_tokens}` : "last request"),
    floor: 0.1,
    hasDots: true,
  },
  {
    title: "Queue",
    value: (load) => load.waiting,
    format: number,
    note: (load) => `${number(load.running)} running`,
    floor: 5,
  },
  {
    title: "Cache in use",
    value: (load) => load.cache_usage,
    format: percent,
    note: () => "fullest replica",
    floor: 0.1,
  },
];

let chosenModel = ""; // or all
let pointedAt = null; // a share of the plots' width

export function plotsView(redraw) {
  const names = server.status.models.map((model) => model.name);
  if (!names.length) return null;
  if (!names.includes(chosenModel)) chosenModel = "";
  const samples = server.samples.map(({ time, loads }) => ({ age: server.time - time, time, load: combined(loads) }));
  // It grows by whole minutes, so that a young server's plots are not mostly empty.
  const span = Math.min(PLOT_SECONDS, Math.max(SHORTEST_SPAN_SECONDS, Math.ceil((samples[0]?.age ?? 0) / 60) * 60));
  const pointed = pointedAt === null ? null : nearest(samples, (1 - pointedAt) * span);
  const period = span === 60 ? "Last minute" : `Last ${count(span / 60, "minute")}`;
  return section(
    "load",
    "Load",
    [h("span", { class: "quiet" }, pointed ? `At ${moment(pointed.time * 1000)}` : period), modelChoice(names, redraw)],
    h(
      "div",
      { class: "plots" },
      PLOTS.map((plot) => plotView(plot, samples, span, pointed, redraw)),
    ),
  );
}

function modelChoice(names, redraw) {
  if (names.length < 2) return null;
  const onchange = (event) => {
    chosenModel = event.target.value;
    redraw();
  };
  const options = names.map((name) => h("option", { key: name, value: name }, name));
  return h("select", { "aria-label": "Plots of", onchange }, h("option", { value: "" }, "All models"), options);
}

function combined(loadsByModel) {
  const loads = Object.entries(loadsByModel)
    .filter(([name]) => !chosenModel || name === chosenModel)
    .map(([, load]) => load);
  const summed = [
    "generated_per_second",
    "prompt_per_second",
    "first_tokens",
    "first_token_seconds",
    "running",
    "waiting",
  ];
  const sums = summed.map((field) => [field, loads.reduce((sum, load) => sum + load[field], 0)]);
  return { ...Object.fromEntries(sums), cache_usage: Math.max(0, ...loads.map((load) => load.cache_usage)) };
}

function nearest(samples, age) {
  return samples.toSorted((a, b) => Math.abs(a.age - age) - Math.abs(b.age - age))[0];
}

function plotView(plot, samples, span, pointed, redraw) {
  const measured = samples.filter((sample) => plot.value(sample.load) !== null);
  const peak = Math.max(0, ...measured.map((sample) => plot.value(sample.load)));
  const top = Math.max(plot.floor, peak);
  const points = measured.map(({ age, load }) => ({ x: span - age, y: HEIGHT * (1 - plot.value(load) / top) }));
  const shown = pointed && measured.length ? nearest(measured, pointed.age) : measured.at(-1);
  const point = (share) => {
    pointedAt = share;
    redraw();
  };
  const canvas = {
    viewBox: `0 0 ${span} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
    onpointermove: (event) => {
      const box = event.currentTarget.getBoundingClientRect();
      point((event.clientX - box.left) / box.width);
    },
    onpointerleave: () => point(null),
  };
  return h(
    "figure",
    { class: "plot card" },
    h("figcaption", null, plot.title),
    h("p", { class: "plot-value" }, shown ? plot.format(plot.value(shown.load)) : "–"),
    h(
      "svg",
      canvas,
      plot.hasDots ? dots(points) : lines(points),
      pointed && shown && h("path", { key: "cursor", class: "cursor", d: `M${span - shown.age} 0V${HEIGHT}` }),
    ),
    h(
      "p",
      { class: "plot-notes quiet" },
      h("span", null, shown ? plot.note(shown.load) : "no data yet"),
      peak > 0 && h("span", null, `peak ${plot.format(peak)}`),
    ),
  );
}

function dots(points) {
  return h("path", { class: "dots", d: points.map((point) => `M${place(point)}h0`).join("") });
}

function lines(points) {
  const runs = [];
  points.forEach((point, index) => {
    if (index === 0 || point.x - points[index - 1].x > LONGEST_STEP_SECONDS) runs.push([]);
    runs.at(-1).push(point);
  });
  const line = (run) => `M${run.map(place).join("L")}`;
  const area = (run) => `${line(run)}V${HEIGHT}H${run[0].x.toFixed(1)}Z`;
  return [
    h("path", { class: "area", d: runs.map(area).join("") }),
    h("path", { class: "line", d: runs.map(line).join("") }),
  ];
}

function place({ x, y }) {
  return `${x.toFixed(1)} ${y.toFixed(1)}`;
}
