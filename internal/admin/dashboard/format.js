// Turns figures and users' text into what the page shows.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const unknown = "unknown";
export const count = (n) => (n === null ? unknown : whole.format(n));
export const compact = (n) => brief.format(n);
export const rate = (n) => `${n < 100 ? compact(n) : count(n)}/s`;
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

// duration gives a length of time in its two largest units.
export function duration(seconds) {
  if (seconds > 0 && seconds < 0.9995) return `${Math.max(1, Math.round(seconds * 1000))}ms`;
  let rest = Math.round(seconds);
  const parts = [];
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]]) {
    const n = Math.floor(rest / size);
    rest %= size;
    if (n || parts.length) parts.push(n ? count(n) + unit : "");
  }
  return parts.slice(0, 2).join(" ").trim() || "0s";
}

// moment gives a time in the reader's zone, with its date unless that is today.
export function moment(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

// These characters would hide or reorder the text around them.
const invisible = /[\p{C}\p{Zl}\p{Zp}]/gu;

// visible spells out the invisible characters of users' text. It shortens long text in the middle,
// because keys often differ only at their end.
export function visible(text) {
  const short = text.length > 600 ? `${text.slice(0, 400)}…${text.slice(-200)}` : text;
  return short.replace(invisible, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
}

export const sentence = (text) => visible(text.charAt(0).toUpperCase() + text.slice(1)) + (text.endsWith(".") ? "" : ".");

// isExact reports whether a key or an ID can be given to a command as it is shown. JSON replaces bytes
// that are not UTF-8, no argument can hold a NUL, and a worker may know a long key only by its digest.
export const isExact = (text) => !/[\0\ufffd]|…[0-9a-f]{48}$/.test(text);

// quote makes text one word for a shell. Quotes and backslashes go outside the single quotes, where sh
// and fish agree on them. Invisible characters are spelled out for bash and zsh, so that a paste cannot
// hold a line break or a terminal's escape.
export function quote(text) {
  if (/^[\w@+:,./-]+$/.test(text)) return text;
  const bytes = (c) => [...new TextEncoder().encode(c)].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  return `'${text.replace(/['\\]/g, "'\\$&'").replace(invisible, (c) => `'$'${bytes(c)}''`)}'`;
}

// commandLine returns a shaper command with its arguments and its flags, each safely quoted.
export function commandLine(verb, args, flags = {}) {
  const options = Object.entries(flags).map(([name, value]) => (value === true ? `--${name}` : `--${name}=${quote(value)}`));
  const quoted = args.map(quote);
  const rest = args.some((arg) => arg.startsWith("-")) ? [...options, "--", ...quoted] : [...quoted, ...options];
  return ["shaper", verb, ...rest].join(" ");
}

const states = {
  idle: ["quiet", "Nothing waits."],
  scheduled: ["quiet", "No message is due yet."],
  flowing: ["good", "Messages leave as they come."],
  pacing: ["busy", "Messages wait for a limit."],
  keys_held: ["warn", "Single keys are held back, and the others flow."],
  saturated: ["warn", "Messages wait for calls in flight."],
  retrying: ["warn", "Messages wait for their next attempt."],
  throttled: ["warn", "The receiver asked to slow down."],
  paused: ["warn", "An operator paused it."],
  starting: ["quiet", "It is being taken over or handed over."],
};

// tone is the colour of a route's state. Any state that is not listed is a fault.
export const tone = (route) => states[route.state]?.[0] ?? "bad";

export const heldBy = (route) => (route.held_by ? sentence(`held back: ${route.held_by}`) : (states[route.state]?.[1] ?? ""));

export const waiting = (route) => (route.backlog_known ? count(route.backlog) : unknown);
