"""Everything that defines a training run. Each field is also a key of the TOML file and a flag of the command."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

FORMAT_VERSION = 1
BUILT_IN = Path(__file__).parents[1] / "weights"
PATH_FIELDS = ("data", "camera", "masks", "validation", "textures", "photos", "start_from")
# These may differ when a run is resumed.
ADJUSTABLE = {
    *("epochs", "first_phase_epochs", "batch_size", "accumulate", "validation", "peak"),
    *("precision", "device", "workers", "save_minutes"),
}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_pair(value: Any) -> list[Any]:
    values = _as_list(value)
    return values * 2 if len(values) == 1 else values


def _as_stored(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords as they come back from a file."""
    listed = {name: value for name, value in keywords.items() if value is not None}
    return json.loads(json.dumps(listed))


def _located(path: Path) -> Path:
    if re.search("[\ud800-\udfff]", str(whole := path.resolve())):  # or the first checkpoint would fail
        raise ValueError("expected a path in UTF-8, which is all that a recipe's file can hold")
    return whole


def _as_name(network: Any) -> Any:
    return f"{network.__module__}:{network.__qualname__}" if isinstance(network, type) else network


ClassName = Annotated[str, BeforeValidator(_as_name)]
Keywords = Annotated[dict[str, Any], AfterValidator(_as_stored)]
Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[Path, AfterValidator(_located)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_as_list)]
Gain = Annotated[float, Field(gt=0, le=1e9)]  # beyond it, squared errors overflow float32
Bits = Annotated[float, Field(gt=0, le=60)]  # photons are counted in 64 bits
Gains = Annotated[tuple[Gain, Gain], BeforeValidator(_as_pair)]
BitRange = Annotated[tuple[Bits, Bits], BeforeValidator(_as_pair)]
Size = Annotated[tuple[Annotated[int, Field(ge=8)], Annotated[int, Field(ge=8)]], BeforeValidator(_as_pair)]


class Recipe(BaseModel):
    """The defaults are the published training of LDM-DUN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    network: ClassName = Field("ldm-dun", description="One of ours, such as tep-net, or MODULE:CLASS for your own.")
    model: Keywords = Field({}, description="Keywords of the model's constructor, such as stages=5 or step=1.")
    start_from: Location | None = Field(None, description="Fine-tune this checkpoint, ours or a published one.")

    data: Locations = Field((), description="Cubes to train on, or folders of them.")
    validation: Locations = Field((), description="Cubes to score after each epoch, or folders of them.")
    peak: PositiveFloat | None = Field(None, description="The value that stands for 1 in the cubes that hold counts.")
    camera: Location | None = Field(None, description="A camera file to train for, in place of masks and geometry.")
    masks: Locations = Field((), description="Mask files, cropped at random. Without any, every mask is random.")
    sheared: bool | None = Field(None, description="Whether 3-D masks are in the detector's layout.")
    any_camera: bool = Field(False, description="For anycam: vary the bands, masks, views, noise and scenes.")
    random_masks: Share = Field(0, description="The share of samples with a random mask although there are files.")
    crop: Size = Field((256, 256), description="A sample's size, or its height and width.")
    mosaics: Share = Field(0.5, description="The share of real samples that are put together from four crops.")
    textures: Locations = Field((), description="More cubes, with any bands, that are used only with new spectra.")
    photos: Locations = Field((), description="Colour pictures, or folders of them, to use as more textures.")
    recoloured: Share = Field(0, description="The share of samples that are crops with new, random spectra.")
    synthetic: Share = Field(0, description="The share of samples that are made-up scenes of shaded shapes.")
    exposure: Gains = Field((1, 1), description="The range of a random gain on each sample.")
    noisy: Share = Field(0, description="The share of samples with shot noise; 1 is the recipe for real cameras.")
    shot_bits: BitRange = Field((11, 11), description="The range of log2 of the electrons at full scale in those.")
    mask_blur: Share = Field(0, description="Their light is coded by a mask up to this much blurrier than the model's.")

    epochs: PositiveInt = Field(300, description="Epochs of the last phase.")
    first_phase_epochs: NonNegativeInt = Field(600, description="Epochs of LDM-DUN's phase 1.")
    epoch_samples: PositiveInt = Field(5000, description="Samples in an epoch.")
    batch_size: PositiveInt = Field(1, description="Samples that one process takes at once.")
    accumulate: PositiveInt = Field(1, description="Batches whose gradients make one step.")
    optimiser: Literal["adam", "muon"] = Field("adam", description="Muon learns more in a short run.")
    learning_rate: PositiveFloat = Field(4e-4, description="The highest rate.")
    hold: Share = Field(0, description="The share of a phase that passes before the cosine decay starts.")
    weight_decay: NonNegativeFloat = Field(0, description="Decoupled weight decay.")
    clip: PositiveFloat = Field(0.2, description="The largest gradient norm.")
    ema: float = Field(0.999, ge=0, lt=1, description="The decay of the averaged weights, which are the result.")
    seed: NonNegativeInt = Field(0, lt=2**32, description="Fixes the first weights and every sample.")

    precision: Literal["float32", "bfloat16", "float16"] = Field("float32", description="Mixed precision.")
    device: str | None = Field(None, description="By default a GPU if there is one.")
    workers: NonNegativeInt | None = Field(None, description="Loader processes: by default up to 8 for a GPU, else 0.")
    save_minutes: NonNegativeFloat = Field(5, description="The time between checkpoints.")

    @model_validator(mode="after")
    def _check_sources(self) -> "Recipe":
        made_up = self.synthetic + self.recoloured
        if made_up > 1 + 1e-9:
            raise ValueError(f"expected synthetic and recoloured to add up to at most 1, got {made_up:g}")
        if not self.data and (made_up < 1 - 1e-9 or (self.recoloured and not self.textures + self.photos)):
            raise ValueError("expected cubes to train on (--data), got none")
        return self

    def to_toml(self) -> str:
        values = self.model_dump(mode="json", exclude_none=True)
        values |= {f"model.{name}": value for name, value in values.pop("model").items()}
        lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items())
        return f"format_version = {FORMAT_VERSION}\n" + "".join(lines)


def read_recipe(path: Path | str | None = None, **overrides: Any) -> Recipe:
    """The recipe in a TOML file, whose paths are relative to it, with ``overrides`` on top.

    The names "anycam" and "fine-tune" stand for the recipes that make and that adapt the built-in weights.
    """
    path = Path(path) if path else None
    if path and not path.is_file() and (BUILT_IN / f"{path}.toml").is_file():
        path = BUILT_IN / f"{path}.toml"
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"expected {path} to be a TOML file: {error}") from None
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"expected {path} to have format_version {FORMAT_VERSION}, got {version}. Update cassi_fast.")
    for name in values.keys() & PATH_FIELDS:
        assert path
        located = [path.parent / Path(str(entry)).expanduser() for entry in _as_list(values[name])]
        values[name] = located if isinstance(values[name], list) else located[0]
    if isinstance(values.get("model"), dict):
        overrides["model"] = values["model"] | overrides.get("model", {})
    try:
        return Recipe(**values | overrides)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        problem = "no such setting" if first["type"] == "extra_forbidden" else first["msg"].lower()
        raise ValueError(f"{first['loc'][0]}: {problem}, got {first['input']!r}") from None
