// The page's entry: it watches the server, and draws everything again at each change.

import { drawChat } from "./chat/chat.js";
import { byId, h, render } from "./dom.js";
import { moment, sentence } from "./format.js";
import { askForKey, showKeyControls } from "./key.js";
import { server, watch } from "./monitor.js";
import { drawOutcomes } from "./status/actions.js";
import { devicesView } from "./status/devices.js";
import { incidentsView } from "./status/incidents.js";
import { modelsView, workersView } from "./status/models.js";
import { plotsView } from "./status/plots.js";
import { verdictOf } from "./status/verdict.js";
import { verdictView } from "./status/verdict_view.js";

function draw() {
  const needsKey = server.link === "needs key";
  const isShown = Boolean(server.status) && !needsKey;
  showKeyControls(needsKey);
  byId("dashboard").hidden = !isShown;
  byId("sections").hidden = !isShown;
  document.body.classList.toggle("stale", server.link === "lost");
  render(byId("lost"), server.link === "lost" && lostBanner());
  if (isShown) drawDashboard();
  else document.title = "shardkeeper";
}

function drawDashboard() {
  const verdict = verdictOf(server);
  document.title = `${verdict.title} · shardkeeper`;
  render(byId("announcer"), verdict.title);
  render(byId("version"), server.status.version);
  render(
    byId("status"),
    verdictView(verdict),
    plotsView(draw),
    modelsView(),
    workersView(),
    devicesView(),
    incidentsView(draw),
  );
  drawOutcomes();
  drawChat();
}

function lostBanner() {
  const title = server.heardAt ? `Lost the server at ${moment(server.heardAt)}.` : "Cannot reach the server.";
  return h("p", null, h("strong", null, title), ` ${sentence(server.problem)} Trying again…`);
}

for (;;) {
  await watch(draw);
  await askForKey();
}
