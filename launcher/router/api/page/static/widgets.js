// The small parts that several views share.

import { h } from "./dom.js";
import { capital, percent, words } from "./format.js";

const TONES = {
  good: ["ready", "in_use", "done"],
  busy: ["starting", "draining", "running", "checking"],
  warn: ["degraded", "recovering", "refused"],
  bad: ["failed", "retired"],
};
// Each tone has a shape too, so that none depends on its colour.
const MARKS = {
  good: "m7 12.5 3.5 3.5L17 9",
  busy: "M12 6.5a5.5 5.5 0 1 1-5.5 5.5",
  warn: "M12 7v6m0 4v.01",
  bad: "m8 8 8 8m0-8-8 8",
  idle: "M9.5 8v8m5-8v8",
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";
}

export function mark(tone) {
  const props = { class: `mark ${tone}`, viewBox: "0 0 24 24", "aria-hidden": "true" };
  return h("svg", props, h("circle", { cx: 12, cy: 12, r: 12 }), h("path", { d: MARKS[tone] }));
}

export function badge(state) {
  return h("span", { key: "badge", class: `badge ${toneOf(state)}` }, capital(words(state)));
}

/** `role` is "meter" or "progressbar". A `ratio` of null is progress of unknown size. */
export function bar(role, label, ratio) {
  const isKnown = ratio !== null;
  return h(
    "div",
    {
      key: "bar",
      class: isKnown ? "bar" : "bar endless",
      role,
      "aria-label": label,
      "aria-valuenow": isKnown && Math.round(ratio * 100),
    },
    h("div", { style: { width: isKnown ? percent(ratio) : "" } }),
  );
}

/** `beside` goes at the end of the heading's line. */
export function section(id, title, beside, ...children) {
  const head = h("div", { key: "head", class: "section-head" }, h("h2", { id: `${id}-title` }, title), beside);
  return h("section", { key: id, id, "aria-labelledby": `${id}-title` }, head, children);
}

/** The server's advice puts commands in backticks. */
export function withCode(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", null, part) : part));
}
