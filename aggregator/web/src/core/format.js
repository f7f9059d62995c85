// Figures as people read them. An unknown one is a dash, never a zero.

export const UNKNOWN = "–";
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @param {number} [value] */
export function number(value) {
  if (value === undefined) return UNKNOWN;
  if (value > 0 && value < 0.0005) return "<0.001";
  return Math.abs(value) >= 100 ? whole.format(value) : threeDigits.format(Math.round(value * 1000) / 1000);
}

/** @param {number} value @param {string} noun */
export function count(value, noun) {
  return `${whole.format(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} [value] */
export function cores(value) {
  return value === undefined ? UNKNOWN : `${number(value)} ${value === 1 ? "core" : "cores"}`;
}

/** The largest unit of bytes that the value fills. @param {number} value */
export function byteUnit(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(Math.abs(value), 1)) / 10), BYTE_UNITS.length - 1);
  return { size: 1024 ** power, name: BYTE_UNITS[power] };
}

/** @param {number} [value] */
export function bytes(value) {
  if (value === undefined) return UNKNOWN;
  const { size, name } = byteUnit(value);
  return `${number(value / size)} ${name}`;
}

/** @param {number} [value] */
export function percent(value) {
  if (value === undefined) return UNKNOWN;
  return value > 0 && value < 1 ? "<1%" : `${whole.format(value)}%`;
}

/** @param {number} [part] @param {number} [all] */
export function percentOf(part, all) {
  return part === undefined || !all ? undefined : (100 * part) / all;
}

/** @param {number} [seconds] */
export function duration(seconds) {
  if (seconds === undefined) return UNKNOWN;
  if (seconds < 60) return `${seconds < 10 ? number(Math.round(seconds * 100) / 100) : Math.floor(seconds)} s`;
  /** @type {[number, string, number, string]} */
  const [large, largeName, small, smallName] =
    seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86_400 ? [3600, "h", 60, "min"] : [86_400, "d", 3600, "h"];
  const remainder = Math.floor((seconds % large) / small);
  return `${whole.format(Math.floor(seconds / large))} ${largeName}${remainder ? ` ${remainder} ${smallName}` : ""}`;
}

/** @param {number} ms @param {boolean} [withSeconds] */
export function clock(ms, withSeconds = true) {
  return new Date(ms).toTimeString().slice(0, withSeconds ? 8 : 5);
}

const dayAndMonth = new Intl.DateTimeFormat("en", { day: "numeric", month: "short" });

/** @param {number} ms */
export function day(ms) {
  return dayAndMonth.format(ms);
}

/** In the reader's time zone, with the day unless it is today. @param {number} ms @param {boolean} [withSeconds] */
export function moment(ms, withSeconds = true) {
  const isToday = new Date(ms).toDateString() === new Date().toDateString();
  return isToday ? clock(ms, withSeconds) : `${day(ms)}, ${clock(ms, withSeconds)}`;
}

const SHORT_NAME = 14;

/** Long host names without the words that they all share, at either end. @param {string[]} hostnames */
export function shortHostnames(hostnames) {
  let names = hostnames.map((hostname) => hostname.split(/(?=[.-])/));
  const canDrop = (/** @type {number} */ end) =>
    names.some((words) => words.join("").length > SHORT_NAME) && names.every((words) => words.length > 1 && words.at(end) === names[0].at(end));
  while (canDrop(-1) && names[0].at(-1)?.startsWith(".")) names = names.map((words) => words.slice(0, -1));
  while (canDrop(0)) names = names.map((words) => words.slice(1));
  while (canDrop(-1)) names = names.map((words) => words.slice(0, -1));
  return names.map((words) => words.join("").replace(/^[.-]/, "…"));
}

/** @param {string} words */
export function sentence(words) {
  return words.charAt(0).toUpperCase() + words.slice(1) + (/[.!?]$/.test(words) ? "" : ".");
}

export const RESOURCES = {
  cpu: { title: "CPU", show: cores },
  memory: { title: "Memory", show: bytes },
};
export const RESOURCE_NAMES = /** @type {const} */ (["cpu", "memory"]);

/** For the values of a choice of periods. @type {Record<string, string>} */
export const LAST = { "1h": "the last hour", "12h": "the last 12 hours", "24h": "the last 24 hours", "7d": "the last 7 days" };
export const LAST_OPTIONS = Object.fromEntries(Object.keys(LAST).map((period) => [period, period]));
