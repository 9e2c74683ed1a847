// Turns scrapes of /metrics into rates, shares and percentiles over time. Times are in seconds.

const COUNTERS = { output: "generation_tokens_total", prompt: "prompt_tokens_total" };
const HISTOGRAMS = {
  firstToken: "time_to_first_token_seconds_bucket",
  interToken: "inter_token_latency_seconds_bucket",
};
// Counters whose series are shown as shares of their sum, each under its value of this label.
const SHARES = { outcome: "requests_by_latency_total", role: "prompts_run_total" };
const WINDOW = 10; // each point covers this long, since one second holds too few requests
const MAX_SCRAPE_GAP = 90; // browsers wake a hidden tab once a minute
export const HISTORY_SECONDS = 600;

/** For each metric, its counts by bucket edge or by label, summed over series. */
function parse(text, prefix) {
  const counts = {};
  for (const [key, name] of Object.entries({ ...COUNTERS, ...HISTOGRAMS, ...SHARES })) {
    const buckets = (counts[key] = new Map());
    const sample = new RegExp(`^${prefix}:${name}(\\{.*\\})? (\\S+)`, "gm");
    for (const [, labels = "", value] of text.matchAll(sample)) {
      const edge = Object.hasOwn(SHARES, key)
        ? labels.match(new RegExp(`[{,]${key}="(\\w+)"`))?.[1]
        : Number(labels.match(/[{,]le="([\d.e+-]+)"/)?.[1] ?? Infinity);
      buckets.set(edge, (buckets.get(edge) ?? 0) + Number(value));
    }
  }
  return counts;
}

/** [edge, increase] pairs, by ascending edge. */
function bucketIncreases(before, after) {
  const pairs = [...after].map(([edge, count]) => [edge, count - (before.get(edge) ?? 0)]);
  return pairs.sort(([a], [b]) => a - b);
}

function hasCounterReset(before, after) {
  const hasFallen = (key) => bucketIncreases(before[key], after[key]).some(([, n]) => n < 0);
  return Object.keys(after).some(hasFallen);
}

/** The [low, high] edges of a percentile's bucket, which is all that is known of it, or null. */
function percentile(buckets, share) {
  const rank = share * (buckets.at(-1)?.[1] ?? 0);
  if (rank === 0) return null;
  const index = buckets.findIndex(([, count]) => count >= rank);
  return [buckets[index - 1]?.[0] ?? 0, buckets[index][0]];
}

function pointBetween(first, last) {
  const increases = (key) => bucketIncreases(first.counts[key], last.counts[key]);
  const point = { time: last.time };
  for (const key of Object.keys(COUNTERS)) {
    const [total] = increases(key);
    point[key] = total ? total[1] / (last.time - first.time) : null;
  }
  for (const key of Object.keys(HISTOGRAMS)) {
    point[`${key}50`] = percentile(increases(key), 0.5);
    point[`${key}95`] = percentile(increases(key), 0.95);
  }
  for (const key of Object.keys(SHARES)) {
    const total = increases(key).reduce((sum, [, count]) => sum + count, 0);
    for (const [label, count] of increases(key)) point[label] = total ? count / total : null;
  }
  return point;
}

export class History {
  points = []; // one with nothing but a time is a gap
  #scrapes = [];
  #prefix;

  constructor(prefix) {
    this.#prefix = prefix;
  }

  add(time, text) {
    const scrape = { time, counts: parse(text, this.#prefix) };
    const last = this.#scrapes.at(-1);
    const follows = last && time > last.time && time - last.time < MAX_SCRAPE_GAP;
    // Counting from zero after a fall would draw a spike if a replica merely lagged.
    if (follows && !hasCounterReset(last.counts, scrape.counts)) {
      while (this.#scrapes[1]?.time <= time - WINDOW) this.#scrapes.shift();
      this.#keep(pointBetween(this.#scrapes[0], scrape));
    } else {
      this.addGap(time);
    }
    this.#scrapes.push(scrape);
  }

  addGap(time) {
    this.#scrapes = [];
    this.#keep({ time });
  }

  #keep(point) {
    const isRecent = ({ time }) => time < point.time && time >= point.time - HISTORY_SECONDS;
    this.points = [...this.points.filter(isRecent), point];
  }
}
