// Figures as text.

export const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const precise = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export function count(value) {
  return value == null ? NONE : whole.format(value);
}

export function plural(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function compact(value) {
  return Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? short.format(value) : number(value);
}

export function number(value) {
  if (value == null) return NONE;
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return (size >= 1000 ? whole : precise).format(value || 0).replace("-", "−");
}

/** With a fixed number of decimals, so that a column of them lines up. */
export function score(value) {
  const size = Math.abs(value);
  const isOrdinary = value != null && size < 1000 && (size === 0 || size >= 0.001);
  return isOrdinary ? value.toFixed(3).replace("-", "−") : number(value);
}

export function signed(value) {
  return value > 0 ? `+${score(value)}` : score(value);
}

export function percent(share) {
  if (share == null) return NONE;
  if (share > 0 && share < 0.01) return "<1%";
  return share < 1 && share > 0.99 ? ">99%" : `${Math.round(100 * share)}%`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds === 0) return "0 s";
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${number(1000 * seconds)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export function versions(oldest, newest) {
  if (oldest == null) return NONE;
  return oldest === newest ? `v${oldest}` : `v${oldest}–${newest}`;
}

/** `max_tokens` as "Max tokens". */
export function title(name) {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}

export function sum(values) {
  return values.reduce((total, value) => total + (value ?? 0), 0);
}
