"""A wave from an undersea earthquake crosses a bay and runs up a shoal. Plain NumPy, but for the import.

The shallow-water equations are solved on a staggered grid, with upwind fluxes. The arrays stay on a worker, and only
the printed figures and the plotted maps come back. Usage: shallow_water.py [PLOT.png] [CELLS]
"""

import sys

import matplotlib.pyplot as plt

import teletensor.numpy as np

GRAVITY = 9.81
WIDTH = 200e3  # Metres.
DURATION = 1500.0  # Seconds.


def bay(cells):
    """The depth of the sea at rest, and the first height of its surface."""
    x, y = np.meshgrid(*[np.linspace(0, 1, cells)] * 2)
    depth = 1500 - 1100 * x - 650 * np.exp(-((x - 0.6) ** 2 + (y - 0.5) ** 2) / 0.01)
    return depth, 2 * np.exp(-((x - 0.2) ** 2 + (y - 0.4) ** 2) / 0.002)


def flux(velocity, column):
    """The flow between the rows of cells, with none through the walls."""
    return np.pad(velocity * np.where(velocity > 0, column[:-1], column[1:]), ((1, 1), (0, 0)))


def simulate(depth, height):
    """Returns the last height of the surface, and the highest that each cell saw."""
    cells = len(depth)
    spacing = WIDTH / cells
    steps = int(np.ceil(DURATION * np.sqrt(GRAVITY * depth.max()) / (0.5 * spacing)))
    rate = DURATION / steps / spacing
    north, east = np.zeros((cells - 1, cells)), np.zeros((cells, cells - 1))
    highest, volume = height.copy(), height.sum()
    for step in range(1, steps + 1):
        north -= GRAVITY * rate * np.diff(height, axis=0)
        east -= GRAVITY * rate * np.diff(height, axis=1)
        column = depth + height
        height = height - rate * (np.diff(flux(north, column), axis=0) + np.diff(flux(east.T, column.T), axis=0).T)
        np.maximum(highest, height, out=highest)
        if step % (steps // 5) == 0:
            drift = abs(height.sum() / volume - 1)
            print(f"{step * DURATION / steps:6.0f} s: crest {height.max():.4f} m, volume kept: {drift < 1e-9}")
    return height, highest


def main(path="shallow_water.png", cells=400):
    depth, height = bay(int(cells))
    height, highest = simulate(depth, height)
    print("Highest water from west to east:", np.round(highest[len(highest) // 2, :: len(highest) // 5], 3))

    figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    maps = {"Surface at the end (m)": height, "Highest water (m)": np.minimum(highest, 0.6)}
    for axis, (title, values) in zip(axes, maps.items(), strict=True):
        figure.colorbar(axis.imshow(values, origin="lower", extent=(0, WIDTH / 1e3) * 2))
        axis.set(title=title, xlabel="km", ylabel="km")
    figure.savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
