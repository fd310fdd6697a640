// A chart of samples over time. Its legend gives the latest sample, or the one under the pointer.

import { html, patch, svg } from "./dom.js";
import { compact, duration, moment, unknown } from "./format.js";

const height = 190;
const margin = { top: 8, right: 4, bottom: 20, left: 42 };
const longestGap = 12_000; // Samples further apart than this are not joined.

// chart takes { label, samples, series, end, span }, with times in milliseconds. Each sample has a time.
// Each series is { name, tone, value(sample), format(value) }, with area to fill it, or guide for a dashed
// line that is drawn only if the others come near it.
export const chart = (spec) => Object.assign(html("time-chart"), { spec });

class TimeChart extends HTMLElement {
  #pointer = null;
  #resizes = new ResizeObserver(() => this.#draw());

  constructor() {
    super();
    const point = (x) => {
      this.#pointer = x;
      this.#draw();
    };
    this.addEventListener("pointermove", (e) => point(e.clientX - this.getBoundingClientRect().left));
    this.addEventListener("pointerleave", () => point(null));
  }

  connectedCallback() {
    this.#resizes.observe(this);
    this.#draw();
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
  }

  update(fresh) {
    this.spec = fresh.spec;
    this.#draw();
  }

  #draw() {
    const { label, series, end, span } = this.spec;
    const samples = this.spec.samples.filter((s) => s.time >= end - span);
    const width = this.clientWidth;

    const peak = (one) => Math.max(0, ...samples.map(one.value));
    const traffic = Math.max(...series.filter((s) => !s.guide).map(peak));
    const drawn = series.filter((s) => !s.guide || !traffic || peak(s) <= 10 * traffic);
    const highest = Math.max(...drawn.map(peak)) * 1.05 || 3;
    const step = roundUp(highest / 4);
    const steps = Math.ceil(highest / step);

    const x = (time) => width - margin.right - ((end - time) / span) * (width - margin.left - margin.right);
    const y = (value) => height - margin.bottom - (value / step / steps) * (height - margin.top - margin.bottom);

    const nodes = [];
    for (let i = 0; i <= steps; i++) {
      const at = Math.round(y(i * step)) + 0.5;
      nodes.push(
        svg("line", { class: "grid", x1: margin.left, x2: x(end), y1: at, y2: at }),
        svg("text", { x: margin.left - 8, y: at + 4, "text-anchor": "end" }, compact(i * step)),
      );
    }
    for (let ago = 0; ago <= span; ago += span > 300_000 ? 900_000 : 60_000) {
      const place = { x: x(end - ago), y: height - 4, "text-anchor": ago ? "middle" : "end" };
      nodes.push(svg("text", place, ago ? `−${duration(ago / 1000)}` : "now"));
    }
    for (const one of drawn) {
      for (const stretch of stretches(samples)) {
        const start = x(stretch[0].time);
        const d = `M${start} ${y(one.value(stretch[0]))}${stretch.map((s) => `L${x(s.time)} ${y(one.value(s))}`).join("")}`;
        if (one.area) nodes.push(svg("path", { class: `area ${one.tone}`, d: `${d}V${y(0)}H${start}Z` }));
        nodes.push(svg("path", { class: `line ${one.tone} ${one.guide ? "dashed" : ""}`, d }));
      }
    }

    let shown = samples.findLast((s) => s.time === end);
    const pointing = this.#pointer !== null && samples.length > 0;
    if (pointing) {
      const distance = (sample) => Math.abs(x(sample.time) - this.#pointer);
      shown = samples.reduce((a, b) => (distance(a) < distance(b) ? a : b));
      nodes.push(svg("line", { class: "cursor", x1: x(shown.time), x2: x(shown.time), y1: margin.top, y2: y(0) }));
    }
    const legend = series.map((one) => html(`span.dot.${one.tone}`, `${one.name} `, html("b", shown ? one.format(one.value(shown)) : unknown)));
    patch(this, svg("svg", { role: "img", "aria-label": label, height }, nodes), html("div.legend", legend, pointing && html("span", moment(shown.time))));
  }
}

customElements.define("time-chart", TimeChart);

// roundUp returns the least 1, 2 or 5 times a power of ten that is at least n.
function roundUp(n) {
  const power = 10 ** Math.floor(Math.log10(n));
  return power * ([1, 2, 5].find((m) => m * power >= n) ?? 10);
}

// stretches splits samples wherever nothing was measured, so that a gap looks like a gap.
function stretches(samples) {
  const all = [];
  samples.forEach((sample, i) => {
    if (i === 0 || sample.time - samples[i - 1].time > longestGap) all.push([]);
    all.at(-1).push(sample);
  });
  return all;
}
