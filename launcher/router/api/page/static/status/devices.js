// The GPUs, or the CPU, with their memory.

import { h } from "../dom.js";
import { bytes, percent, sentence } from "../format.js";
import { server } from "../monitor.js";
import { badge, bar, section } from "../widgets.js";

const SHORT_ID = "GPU-12345678".length;

export function devicesView() {
  const { devices } = server.status;
  if (!devices.length) return null;
  return section("devices", "Devices", null, h("ul", { class: "card rows" }, devices.map(deviceView)));
}

/** The start of a UUID is enough to find a card in `nvidia-smi -L`. */
export function deviceLabel(id) {
  return id === "cpu" ? "CPU" : id.slice(0, SHORT_ID);
}

function deviceView(device) {
  const label = deviceLabel(device.id);
  const users = server.status.replicas.filter((replica) => replica.shards.some((shard) => shard.device === device.id));
  const usedBy =
    users.length > 0 && `${users.length > 1 ? "Replicas" : "Replica"} ${users.map((user) => user.id).join(", ")}`;
  const facts = [
    device.utilization !== null && `${percent(device.utilization)} busy`,
    device.temperature !== null && `${Math.round(device.temperature)}\u00a0°C`,
  ];
  return h(
    "li",
    { key: device.id, class: "device" },
    h(
      "div",
      null,
      h(
        "div",
        { class: "row" },
        h("h3", { title: device.id }, label),
        badge(device.state),
        h("span", { class: "quiet" }, usedBy),
      ),
      h("p", { class: "quiet" }, [device.name, ...facts].filter(Boolean).join(" · ")),
      device.detail && h("p", { class: "problem" }, sentence(device.detail)),
    ),
    Boolean(device.memory_total) && device.memory_used !== null && memoryView(device, label),
  );
}

function memoryView({ memory_used: used, memory_total: total }, label) {
  return h(
    "div",
    { class: "memory" },
    h("p", null, h("span", { class: "quiet" }, "Memory"), h("span", null, `${bytes(used)} of ${bytes(total)}`)),
    bar("meter", `Memory of ${label}`, used / total),
  );
}
