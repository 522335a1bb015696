// Shows a conversation. A model's text is shown as it is, and never as Markdown or HTML.

import { h } from "../dom.js";
import { count, duration, number, sentence } from "../format.js";

export function transcriptView(turns, invitation, whyWaiting) {
  if (!turns.length) return h("p", { class: "invitation quiet" }, invitation);
  return turns.map((turn) => [questionView(turn), answerView(turn, whyWaiting)]);
}

function questionView({ text, images }) {
  return h(
    "div",
    { class: "question" },
    images.map(({ name, url }) => h("img", { src: url, alt: name })),
    text && h("p", { dir: "auto" }, text),
  );
}

function answerView(turn, whyWaiting) {
  const isRunning = turn.state === "running";
  const footnote = isRunning ? whyWaiting || (!turn.answer && !turn.reasoning && "Waiting…") : figures(turn);
  return h(
    "div",
    { class: "answer", "aria-busy": isRunning && "true" }, // a screen reader waits for the whole answer
    turn.reasoning && reasoningView(turn),
    turn.answer && h("p", { key: "text", class: "answer-text", dir: "auto" }, turn.answer.trimStart()),
    turn.scores?.length > 0 && scoresView(turn),
    turn.problem && h("p", { key: "problem", class: "problem" }, sentence(turn.problem)),
    footnote && h("p", { key: "footnote", class: "footnote quiet" }, footnote),
  );
}

function reasoningView(turn) {
  return h(
    "details",
    { class: "reasoning", open: !turn.answer },
    h("summary", null, "Reasoning"),
    h("p", { dir: "auto" }, turn.reasoning.trim()),
  );
}

function scoresView({ scoresTitle, scores }) {
  const rows = scores.map(({ text, score }) => h("tr", null, h("td", null, score.toFixed(3)), h("td", null, text)));
  return h("table", { class: "scores" }, h("caption", { class: "quiet" }, scoresTitle), h("tbody", null, rows));
}

function figures({ state, finishReason, tokens, seconds, firstTokenSeconds }) {
  const streamed = seconds - firstTokenSeconds;
  const facts = [
    state === "stopped" && "Stopped",
    finishReason === "length" && "Reached the token limit",
    tokens && count(tokens, "token"),
    tokens > 1 && streamed > 0.1 && `${number((tokens - 1) / streamed)} a second`,
    firstTokenSeconds && `first after ${duration(firstTokenSeconds)}`,
  ];
  return facts.filter(Boolean).join(" · ");
}
