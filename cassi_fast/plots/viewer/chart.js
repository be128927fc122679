// The plot of the spectra.

const POSITIONS = description.wavelengths ?? [...Array(BANDS).keys()];
const ASCENDING = [...POSITIONS.keys()].sort((one, other) => POSITIONS[one] - POSITIONS[other]);
const bandName = (band) => (description.wavelengths ? `${rounded(POSITIONS[band], 5)} nm` : `band ${band}`);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** The first cube's line is whole, and the last of several is dashed. */
const dashesOf = (index, count) => (index === 0 ? "none" : index === count - 1 ? "6 4" : "1 4");

/** About `count` round numbers that span the range. */
function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6)];
  return Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

class Chart {
  static MARGIN = { left: 46, right: 14, top: 8, bottom: 34 };
  static ENDS = [POSITIONS[ASCENDING[0]], POSITIONS[ASCENDING.at(-1)]];

  constructor(svg) {
    this.svg = svg;
  }

  measure() {
    ({ width: this.width, height: this.height } = this.svg.getBoundingClientRect());
  }

  #x(position) {
    const [{ left, right }, [first, last]] = [Chart.MARGIN, Chart.ENDS];
    return left + (last > first ? (position - first) / (last - first) : 0.5) * (this.width - left - right);
  }

  bandAt({ clientX }) {
    const distance = (band) => Math.abs(this.#x(POSITIONS[band]) - clientX + left);
    const { left } = this.svg.getBoundingClientRect();
    return ASCENDING.reduce((one, other) => (distance(other) < distance(one) ? other : one));
  }

  /** Each of `marks` has a colour and a spectrum for each cube. All but the `stressed` one, if any, are faded. */
  draw(marks, { band, normalise, stressed }) {
    const lines = marks.flatMap((mark) =>
      mark.spectra.map(({ mean, deviation }, index) => {
        const gain = normalise ? 1 / (Math.max(...mean.map(Math.abs)) || 1) : 1;
        const shifted = (sign) => mean.map((value, band) => gain * (value + sign * deviation[band]));
        const spread = index === 0 && !isPoint(mark.area) ? [shifted(-1), shifted(1)] : [];
        return { mark, index, values: shifted(0), spread };
      }),
    );
    const all = lines.flatMap(({ values }) => values);
    const [low, high] = [Math.min, Math.max].map((pick) => all.reduce((one, other) => pick(one, other), 0));
    // The axis neither jumps with every dark pixel nor gives a whole step to noise below zero.
    const least = normalise ? 1 : marks.some(({ number }) => number) ? 0 : description.bandLevel / 4;
    const rough = ticks(low, Math.max(high, least) || (low ? 0 : 1), clamp(this.height / 55, 3, 7));
    const levels = rough.filter((level) => level >= low);

    const { left, right, top, bottom } = Chart.MARGIN;
    const [end, base] = [this.width - right, this.height - bottom];
    const y = (value) => base - clamp((value - low) / (levels.at(-1) - low), 0, 1) * (base - top);
    const points = (values) =>
      ASCENDING.map((band) => `${this.#x(POSITIONS[band]).toFixed(1)},${y(values[band]).toFixed(1)}`);
    const [first, last] = Chart.ENDS;
    const places = last > first ? ticks(first, last, clamp(this.width / 70, 3, 8)) : [first];
    const upright = (kind, position) => shape("path", { class: kind, d: `M${this.#x(position)},${top}V${base}` });
    const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);
    const short = (level) =>
      level && (Math.abs(level) >= 1e6 || Math.abs(level) < 1e-3) ? level.toExponential() : level;

    this.svg.replaceChildren(
      ...levels.flatMap((level) => [
        shape("path", { class: "grid", d: `M${left},${y(level)}H${end}` }),
        label(short(level), left - 5, y(level) + 4, "end"),
      ]),
      ...places
        .filter((place) => place >= first && place <= last && (description.wavelengths || Number.isInteger(place)))
        .flatMap((place) => [upright("grid", place), label(place, this.#x(place), base + 15, "middle")]),
      label(description.wavelengths ? "Wavelength (nm)" : "Band", (left + end) / 2, this.height - 3, "middle"),
      upright("band", POSITIONS[band]),
      ...lines.map(({ mark, index, values, spread: [below, above] }) =>
        shape(
          "g",
          { opacity: stressed && stressed !== mark ? 0.2 : 1, fill: mark.colour },
          below
            ? shape("polygon", { points: [...points(below), ...points(above).reverse()].join(" "), opacity: 0.15 })
            : "",
          shape("polyline", {
            class: "spectrum",
            points: points(values).join(" "),
            stroke: mark.colour,
            "stroke-width": index ? 1.3 : 2,
            "stroke-dasharray": dashesOf(index, mark.spectra.length),
          }),
          index ? "" : shape("circle", { cx: this.#x(POSITIONS[band]), cy: y(values[band]), r: 3 }),
        ),
      ),
    );
  }
}
