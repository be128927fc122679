"""The demo's scene: glossy balls on a wooden table before a colour chart, ray-traced with measured reflectances."""

import warnings
from collections.abc import Sequence

import numpy as np


def _vector(x: float, y: float, z: float) -> np.ndarray:
    return np.array([x, y, z], np.float32)


# Patches of the ColorChecker chart, in its own order.
DARK_SKIN, BLUE_SKY, ORANGE, PURPLISH_BLUE = 0, 2, 6, 7
GREEN, RED, YELLOW, MAGENTA, CYAN, WHITE, BLACK = 13, 14, 15, 16, 17, 18, 23
# Each ball's x, z, radius, and the paints of its segments. y is up, the table is y = 0, and z leads away.
BALLS = (
    (0.72, 0.75, 0.62, (RED, WHITE, CYAN, YELLOW, GREEN, WHITE)),
    (-0.78, 0.05, 0.42, (ORANGE,)),
    (0.02, -0.55, 0.31, (GREEN,)),
    (0.74, -0.85, 0.25, (PURPLISH_BLUE,)),
    (-0.58, -1.15, 0.20, (RED,)),
    (-0.08, -1.50, 0.13, (YELLOW,)),
    (0.36, -1.55, 0.11, (MAGENTA,)),
)
EYE, WALL_Z = _vector(0, 2.1, -5.0), 1.8
LAMP = _vector(-0.55, 0.68, -0.485)  # a unit vector
SAMPLES = 2  # rays per pixel along each axis


def reflectances(wavelengths: Sequence[float]) -> np.ndarray:
    """The 24 patches of the ColorChecker, as averaged by BabelColor: (24, L)."""
    with np.printoptions(), warnings.catch_warnings():  # the import changes NumPy's print options
        warnings.simplefilter("ignore")
        import colour
    patches = colour.SDS_COLOURCHECKERS["BabelColor Average"].values()
    return np.array([np.interp(wavelengths, patch.wavelengths, patch.values) for patch in patches], np.float32)


def still_life(size: int, wavelengths: Sequence[float]) -> np.ndarray:
    """A float32 cube (L, size, size) in [0, 1]."""
    across, down = np.meshgrid(*[np.linspace(-0.27, 0.27, size * SAMPLES, dtype=np.float32)] * 2)
    rays = _unit(np.stack([across, -down - 0.31, 1 - 0.31 * down], -1).reshape(-1, 3))
    depth, normals, paint, tone, gloss = _room(rays)

    for x, z, radius, paints in BALLS:
        centre = _vector(x, radius, z)
        along = rays @ (centre - EYE)
        inside = radius**2 - ((centre - EYE) ** 2).sum() + along**2
        distance = along - np.sqrt(inside.clip(0))
        hit = (inside > 0) & (distance < depth)
        depth[hit], tone[hit], gloss[hit] = distance[hit], 1, 0.6
        normals[hit] = normal = (EYE + distance[hit, None] * rays[hit] - centre) / radius
        turn = np.arctan2(normal @ [0.94, -0.24, 0.24], normal @ [0, 0.71, 0.71])
        paint[hit] = np.take(paints, np.floor(turn / (2 * np.pi) * len(paints)).astype(int), mode="wrap")

    sunlit, open_sky = _shadows(EYE + depth[:, None] * rays, normals)
    shade = tone * (0.78 * (normals @ LAMP).clip(0) * sunlit + 0.27 * open_sky)
    glint = gloss * sunlit * (normals * _unit(LAMP - rays)).sum(-1).clip(0) ** 120
    spectra = reflectances(wavelengths)[paint] * shade[:, None] + glint[:, None]
    cube = spectra.reshape(size, SAMPLES, size, SAMPLES, -1).mean((1, 3)).clip(0, 1)
    return np.ascontiguousarray(cube.transpose(2, 0, 1), np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _room(rays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where each ray meets the table or the wall: depth, normal, paint, tone and gloss."""
    to_table, to_wall = -EYE[1] / rays[:, 1], (WALL_Z - EYE[2]) / rays[:, 2]
    on_table = to_table < to_wall
    depth = np.minimum(to_table, to_wall)
    x, y, z = (EYE + depth[:, None] * rays).T
    normals = np.where(on_table[:, None], _vector(0, 1, 0), _vector(0, 0, -1))

    plank, within = np.divmod(1.5 * x + 0.35 * z, 1)
    grain = np.sin(26 * within + 2.2 * np.sin(1.3 * z + 2.4 * plank) + 0.8 * np.sin(3.1 * z + 7 * within + plank))
    wood = (1.25 + 0.2 * np.sin(2.1 * plank) + 0.13 * grain) * np.where(within < 0.03, 0.45, 1)
    paint = np.where(on_table, DARK_SKIN, BLUE_SKY)
    tone = np.where(on_table, 1.25 * wood, 0.75 - 0.16 * x)

    (column, u), (row, v) = np.divmod((x + 1.6) / 0.3, 1), np.divmod((1.5 - y) / 0.3, 1)
    board = ~on_table & (abs(x + 0.7) < 0.95) & (abs(y - 0.9) < 0.65)
    patch = board & (abs(column - 2.5) < 3) & (abs(row - 1.5) < 2) & (abs(u - 0.5) < 0.42) & (abs(v - 0.5) < 0.42)
    paint[board], tone[board] = BLACK, 1.3
    paint[patch] = (6 * row + column)[patch]
    return depth, normals, paint, tone, np.zeros_like(depth)


def _shadows(points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of the lamp and of the sky that the balls leave to each point."""
    sunlit, open_sky = np.ones((2, len(points)), np.float32)
    for x, z, radius, _ in BALLS:
        towards = _vector(x, radius, z) - points
        squared, along = np.einsum("ij,ij->i", towards, towards), towards @ LAMP
        clearance = (np.sqrt((squared - along**2).clip(0)) - radius) / (0.25 * along.clip(1e-3))
        sunlit *= np.where(along > 0, (0.5 + clearance).clip(0, 1), 1)
        open_sky *= 1 - (radius**2 * np.einsum("ij,ij->i", towards, normals) / squared**1.5).clip(0, 1)
    return sunlit, open_sky
