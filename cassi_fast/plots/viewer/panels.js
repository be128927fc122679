// The pictures: what each one shows, and the zoom that they share.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const SHADES = 4096;
const encoded = (linear) => (linear <= 0.0031308 ? 12.92 * linear : 1.055 * linear ** (1 / 2.4) - 0.055);
const SRGB = Uint8ClampedArray.from({ length: SHADES }, (_, shade) => 255 * encoded(shade / (SHADES - 1)));

/** Colours from the lowest value, which is `low` times the highest, to the highest. */
function palette(low, stops, curve = (share) => share) {
  const channels = [0, 1, 2].map((channel) =>
    Uint8ClampedArray.from({ length: SHADES }, (_, shade) => {
      const place = curve(shade / (SHADES - 1)) * (stops.length - 1);
      const below = Math.min(Math.floor(place), stops.length - 2);
      return stops[below][channel] + (place - below) * (stops[below + 1][channel] - stops[below][channel]);
    }),
  );
  const samples = [0, 1, 2, 3, 4, 5, 6, 7, 8].map((step) => Math.round((step / 8) * (SHADES - 1)));
  const css = `linear-gradient(to right, ${samples.map((shade) => `rgb(${channels.map((shades) => shades[shade])})`)})`;
  return { low, channels, css };
}

const COLOUR = { low: 0, channels: [SRGB, SRGB, SRGB] };
const GREY = palette(
  0,
  [
    [0, 0, 0],
    [255, 255, 255],
  ],
  encoded,
);
const HEAT = palette(0, [
  [0, 0, 0],
  [80, 20, 120],
  [185, 55, 120],
  [250, 135, 95],
  [255, 250, 190],
]);
const SIGNED = palette(-1, [
  [175, 220, 255],
  [45, 110, 205],
  [16, 16, 16],
  [205, 70, 45],
  [255, 215, 160],
]);

/** The zoom beyond a fit, and the place in the middle of each panel as shares of its picture. */
const camera = { zoom: 1, x: 0.5, y: 0.5 };
const LARGEST_PIXEL = 64;

class Panel {
  #shown;
  #reading = element("span", { className: "reading" });
  #scale = element("span", { className: "scale" });
  #marks = element("div");
  #pointer = element("div", { className: "box pointer", hidden: true });

  /** `content(band)` gives one or three images, their palette and the value at its end; `band` is null for colour. */
  constructor(name, content, { height = HEIGHT, width = WIDTH, showsScene = true } = {}) {
    Object.assign(this, { content, height, width, showsScene });
    this.canvas = element("canvas", { height, width });
    this.stage = element("div", { className: "stage" }, this.canvas, this.#marks, this.#pointer);
    const title = element("span", { className: "name", textContent: name, title: name });
    this.figure = element("figure", {}, element("figcaption", {}, title, this.#reading, this.#scale), this.stage);
  }

  paint(band, gain) {
    const { images, palette, level, note } = (this.#shown = this.content(band));
    const picture = new ImageData(this.width, this.height);
    const [data, factor] = [picture.data.fill(255), (SHADES - 1) / (1 - palette.low)];
    const [slope, start] = [(factor * gain) / level, 0.5 - factor * palette.low];
    palette.channels.forEach((shades, channel) => {
      const values = images[channel % images.length];
      for (let pixel = 0; pixel < values.length; pixel++) {
        const shade = values[pixel] * slope + start;
        data[4 * pixel + channel] = shades[shade < 0 ? 0 : shade >= SHADES ? SHADES - 1 : shade | 0];
      }
    });
    this.canvas.getContext("2d").putImageData(picture, 0, 0);
    const end = Number((level / gain).toPrecision(2));
    const bar = element("i", { style: `background: ${palette.css}` });
    this.#scale.replaceChildren(note ?? "", ...(palette.css ? [bar, `${palette.low ? "±" : ""}${end}`] : []));
  }

  /** Reading the stage's size forces a layout, so it is kept. */
  measure() {
    this.room = { x: this.stage.clientWidth, y: this.stage.clientHeight };
    this.fit = Math.min(this.room.x / this.width, this.room.y / this.height);
  }

  /** The size of a pixel on the stage, and the place of the picture's corner. */
  get placement() {
    const size = this.fit * camera.zoom;
    const [x, y] = [camera.x * this.width, camera.y * this.height];
    return { size, x: this.room.x / 2 - x * size, y: this.room.y / 2 - y * size };
  }

  /** In pixels of the picture, with fractions. */
  locate({ clientX, clientY }) {
    const [box, { size, x, y }] = [this.stage.getBoundingClientRect(), this.placement];
    return { row: (clientY - box.top - y) / size, column: (clientX - box.left - x) / size };
  }

  contains({ row, column }) {
    return row >= 0 && row < this.height && column >= 0 && column < this.width;
  }

  /** Moves the picture by a distance on the screen, and then zooms about a place in it. */
  move(right, down, factor = 1, about = { row: camera.y * this.height, column: camera.x * this.width }) {
    const zoom = clamp(camera.zoom * factor, 1, Math.max(LARGEST_PIXEL / this.fit, 1));
    const axes = [
      ["x", right, about.column, this.width],
      ["y", down, about.row, this.height],
    ];
    for (const [axis, distance, place, pixels] of axes) {
      const [moved, fixed] = [camera[axis] - distance / (this.fit * camera.zoom * pixels), place / pixels];
      const margin = Math.min(this.room[axis] / (2 * this.fit * zoom * pixels), 0.5);
      camera[axis] = clamp(fixed + ((moved - fixed) * camera.zoom) / zoom, margin, 1 - margin);
    }
    camera.zoom = zoom;
  }

  place(marks) {
    const { size, x, y } = this.placement;
    this.canvas.style.transform = `translate(${x}px, ${y}px) scale(${size})`;
    this.canvas.style.imageRendering = size * devicePixelRatio >= 2 ? "pixelated" : "auto";
    const boxes = (this.showsScene ? marks : []).map(({ area, number, colour }) => {
      const box = element("div", { className: "box", style: `--colour: ${colour}` }, element("b", {}, number));
      return this.#framing(box, area);
    });
    this.#marks.replaceChildren(...boxes);
  }

  point(area) {
    const { images } = this.#shown;
    this.#pointer.hidden = !area;
    if (area) this.#framing(this.#pointer, area);
    const hasValue = area && isPoint(area) && images.length === 1;
    this.#reading.textContent = hasValue ? rounded(images[0][area.top * this.width + area.left]) : "";
  }

  #framing(box, area) {
    const { size, x, y } = this.placement;
    const spare = isPoint(area) ? Math.max(12 - size, 4) / 2 : 2; // a pixel may be too small to frame
    box.classList.toggle("round", isPoint(area) && size < 8);
    Object.assign(box.style, {
      left: `${x + area.left * size - spare}px`,
      top: `${y + area.top * size - spare}px`,
      width: `${(area.right - area.left) * size + 2 * spare}px`,
      height: `${(area.bottom - area.top) * size + 2 * spare}px`,
    });
    return box;
  }
}

/** The cubes, each one's difference from the last, and the frame's residual. */
function panelsOf(cubes) {
  const { level, differenceLevel, residual, trueColour } = description;
  const reference = cubes.at(-1);
  const pictures = cubes.map(
    (cube) =>
      new Panel(cube.name, (band) =>
        band === null
          ? { images: cube.colours, palette: COLOUR, level, note: trueColour ? "sRGB" : "false colour" }
          : { images: [cube.planes[band].values()], palette: GREY, level: description.bandLevel },
      ),
  );
  const differences = cubes.slice(0, -1).map((cube) => {
    let distance;
    return new Panel(`${cube.name} − ${reference.name}`, (band) =>
      band === null
        ? { images: [(distance ??= cube.distance(reference))], palette: HEAT, level: differenceLevel, note: "RMS" }
        : { images: [cube.difference(reference, band)], palette: SIGNED, level: differenceLevel },
    );
  });
  if (!residual) return [...pictures, ...differences];
  const [[height, width], images] = [residual.shape, [new Plane(residual.plane).values()]];
  const content = () => ({ images, palette: SIGNED, level: residual.level });
  return [
    ...pictures,
    ...differences,
    new Panel("Residual of the frame", content, { height, width, showsScene: false }),
  ];
}

/** Gives the grid the number of columns that makes the pictures largest. */
function arrange(grid, panels) {
  const size = (columns) =>
    Math.min(
      grid.clientWidth / columns / WIDTH,
      (grid.clientHeight / Math.ceil(panels.length / columns) - 28) / HEIGHT,
    );
  const best = panels.map((_, index) => index + 1).reduce((one, other) => (size(other) > size(one) ? other : one));
  grid.style.gridTemplateColumns = `repeat(${best}, minmax(0, 1fr))`;
  for (const panel of panels) panel.measure();
}
