// How figures, times and the server's words are written for people.

/** In decimal units, as in the log. */
export function bytes(count) {
  return count >= 1e9 ? `${(count / 1e9).toFixed(1)} GB` : `${Math.round(count / 1e6)} MB`;
}

export function percent(ratio) {
  return `${Math.round(ratio * 100)}%`;
}

export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export function duration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${number(seconds)} s`;
}

export function count(amount, noun) {
  return `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function ago(seconds) {
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ago`;
  return `${count(Math.floor(seconds / 86400), "day")} ago`;
}

/** In the reader's time zone, with the date unless it is today's. */
export function moment(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
}

/** For a state or a phase, such as warming_up. */
export function words(name) {
  return name.replaceAll("_", " ");
}

/** The server's messages begin in lower case. One that begins with a setting, a path or a model's name stays so. */
export function capital(text) {
  return /^[a-z]+( |$)/.test(text) ? text[0].toUpperCase() + text.slice(1) : text;
}

export function sentence(text) {
  return /[.!?]$/.test(text) || !text ? capital(text) : `${capital(text)}.`;
}
