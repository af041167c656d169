"""The loss curve, as a picture."""

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.system.figures import png_of, tidy
from handgrad.training.history import History

_TRAINING, _SCORED, _KEPT = "#0072B2", "#D55E00", "#555555"
_MOST_MARKERS = 40


def curve_picture(history: History, title: str, scored_set: str) -> bytes:
    epochs, canvas = history.epochs, Canvas(figsize=(9, 3.9), layout="constrained")
    left, right = canvas.subplots(1, 2, sharex=True)
    ends, points = range(1, len(epochs) + 1), []
    for number, epoch in enumerate(epochs):
        parts = [(total, rows) for total, rows in zip(epoch.loss_sums, epoch.loss_rows, strict=True) if rows]
        if len(epochs) > _MOST_MARKERS:  # the parts of so many epochs would be a band of noise
            parts = [(sum(epoch.loss_sums), sum(epoch.loss_rows))]
        done = 0
        for total, rows in parts:
            points.append((number + (done + rows / 2) / sum(epoch.loss_rows), total / rows))
            done += rows
    look = {"color": _SCORED, "marker": "o" if len(epochs) <= _MOST_MARKERS else "", "markersize": 4}
    left.plot(*zip(*points, strict=True), color=_TRAINING, linewidth=1, label="training batches")
    left.plot(ends, [epoch.loss for epoch in epochs], **look, label=f"{scored_set} rows")
    if history.plateau:
        for panel in (left, right):
            label = f"the kept weights, epoch {history.kept_epoch:,}"
            panel.axvline(history.kept_epoch, color=_KEPT, linewidth=1, linestyle="--", label=label)
    canvas.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    left.set_ylabel("loss")
    low, high = min(loss for _, loss in points), max(loss for _, loss in points)
    if low > 0 and high > 30 * low:
        left.set_yscale("log")
    if epochs[0].accuracy is None:
        right.plot(ends, [epoch.rmse for epoch in epochs], **look)
        right.set_ylabel(f"RMS error on {scored_set} rows")
    else:
        right.plot(ends, [100 * (epoch.accuracy or 0) for epoch in epochs], **look)
        right.set_ylabel(f"accuracy on {scored_set} rows, %")
    for panel in (left, right):
        panel.set(xlabel="epoch", xlim=(0, 1.02 * len(epochs)))
        panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        tidy(panel)
    canvas.suptitle(title, fontsize=11)
    return png_of(canvas)
