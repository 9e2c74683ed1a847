// Formats numbers, times and durations for display.

const INTEGER = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const PERCENT = new Intl.NumberFormat("en", { style: "percent" });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

export const formatInteger = (number) => INTEGER.format(number);
export const formatCompact = (number) => COMPACT.format(number);
export const formatPercent = (share) => PERCENT.format(share);
export const formatTime = (date) => CLOCK.format(date);

export function formatDuration(seconds) {
  return seconds < 0.9995 ? `${formatCompact(seconds * 1000)} ms` : `${formatCompact(seconds)} s`;
}

/** A histogram's bucket, with both ends in one unit. */
export function formatDurationRange([low, high]) {
  if (high === Infinity) return `> ${formatDuration(low)}`;
  if (low === 0) return `≤ ${formatDuration(high)}`;
  const end = formatDuration(high);
  return `${formatCompact(end.endsWith("ms") ? low * 1000 : low)}–${end}`;
}
