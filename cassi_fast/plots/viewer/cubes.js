// The page's values, as plots/page.py encodes them, and what is computed from them.

const description = JSON.parse(document.getElementById("description").textContent);
const [BANDS, HEIGHT, WIDTH] = description.shape;

/** One image of 16-bit codes. It takes the text of the next element that holds some. */
class Plane {
  static #elements = document.querySelectorAll("script.plane")[Symbol.iterator]();

  constructor({ zero, step, squared }) {
    const element = Plane.#elements.next().value;
    const text = atob(element.textContent);
    element.remove();
    const codes = new Uint16Array(text.length / 2);
    for (let i = 0; i < codes.length; i++) codes[i] = text.charCodeAt(2 * i) | (text.charCodeAt(2 * i + 1) << 8);
    Object.assign(this, { codes, zero, step, squared });
  }

  at(pixel) {
    const level = (this.codes[pixel] - this.zero) * this.step;
    return this.squared ? level * Math.abs(level) : level;
  }

  values(into = new Float32Array(this.codes.length)) {
    for (let pixel = 0; pixel < into.length; pixel++) into[pixel] = this.at(pixel);
    return into;
  }
}

class Cube {
  #colours;

  constructor({ name, planes }) {
    this.name = name;
    this.planes = planes.map((plane) => new Plane(plane));
  }

  /** Linear sRGB, as three images. */
  get colours() {
    if (this.#colours) return this.#colours;
    const [red, green, blue, values] = Array.from({ length: 4 }, () => new Float32Array(HEIGHT * WIDTH));
    this.planes.forEach((plane, band) => {
      const [r, g, b] = description.weights.map((row) => row[band]);
      plane.values(values);
      for (let pixel = 0; pixel < values.length; pixel++) {
        red[pixel] += r * values[pixel];
        green[pixel] += g * values[pixel];
        blue[pixel] += b * values[pixel];
      }
    });
    return (this.#colours = [red, green, blue]);
  }

  /** Each band's mean and standard deviation over an area, whose `bottom` and `right` lie just outside it. */
  spectrum({ top, left, bottom, right }) {
    const count = (bottom - top) * (right - left);
    const [mean, deviation] = [[], []];
    for (const plane of this.planes) {
      const first = plane.at(top * WIDTH + left); // sums around it do not cancel
      let [sum, squares] = [0, 0];
      for (let row = top; row < bottom; row++) {
        for (let pixel = row * WIDTH + left; pixel < row * WIDTH + right; pixel++) {
          const value = plane.at(pixel) - first;
          sum += value;
          squares += value * value;
        }
      }
      mean.push(first + sum / count);
      deviation.push(Math.sqrt(Math.max(squares / count - (sum / count) ** 2, 0)));
    }
    return { mean, deviation };
  }

  difference(other, band) {
    const [values, theirs] = [this.planes[band].values(), other.planes[band]];
    for (let pixel = 0; pixel < values.length; pixel++) values[pixel] -= theirs.at(pixel);
    return values;
  }

  /** The root of the mean square over the bands. */
  distance(other) {
    const sums = new Float64Array(HEIGHT * WIDTH);
    this.planes.forEach((ours, band) => {
      const theirs = other.planes[band];
      for (let pixel = 0; pixel < sums.length; pixel++) {
        const difference = ours.at(pixel) - theirs.at(pixel);
        sums[pixel] += difference * difference;
      }
    });
    return sums.map((sum) => Math.sqrt(sum / BANDS));
  }
}

/** In degrees, and NaN if either spectrum is black. */
function spectralAngle(one, other) {
  const product = one.reduce((sum, value, band) => sum + value * other[band], 0);
  return (Math.acos(Math.min(product / Math.hypot(...one) / Math.hypot(...other), 1)) * 180) / Math.PI;
}

const isPoint = ({ top, left, bottom, right }) => bottom - top === 1 && right - left === 1;
const placeOf = (area) =>
  isPoint(area) ? `${area.top}, ${area.left}` : `${area.top}:${area.bottom}, ${area.left}:${area.right}`;
const rounded = (value, digits = 4) => String(Number.isInteger(value) ? value : Number(value.toPrecision(digits)));

/** A row for each band, and a column for each mark in each cube. No cell starts with a name, so none is a formula. */
function spectraTable(marks, cubes, separator) {
  const columns = [["band", [...Array(BANDS).keys()]]];
  if (description.wavelengths) columns.push(["wavelength (nm)", description.wavelengths]);
  for (const { number, area, spectra } of marks) {
    spectra.forEach(({ mean, deviation }, index) => {
      const title = `${number} at (${placeOf(area)}) in ${cubes[index].name}`;
      const digits = (values) => values.map((value) => rounded(value, 6));
      if (isPoint(area)) columns.push([`point ${title}`, digits(mean)]);
      else columns.push([`mean ${title}`, digits(mean)], [`deviation ${title}`, digits(deviation)]);
    });
  }
  // A spreadsheet that expects another separator would start a cell at it, whatever the quotes.
  const titles = columns.map(
    ([title]) => `"${title.replace(/([,;\s]["\s]*)(?=[=+\-@])/g, "$1'").replaceAll('"', '""')}"`,
  );
  const rows = Array.from({ length: BANDS }, (_, band) => columns.map(([, values]) => values[band]));
  return [titles, ...rows].map((row) => row.join(separator) + "\r\n").join("");
}
