"""Plot the figure in the README."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import jaxkde as jk

DOCS = Path(__file__).parent
frame = pd.read_csv(DOCS.parent / "tests" / "data" / "faithful.csv")
model = jk.kde(frame, "mlcv")
figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.6), layout="constrained")
jk.plot.contour(model, left, points=True)
jk.plot.density(model.marginal("waiting"), right, rug=True, band=True)
figure.savefig(DOCS / "faithful.png", dpi=90)
