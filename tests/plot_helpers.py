"""Readers of what a plot drew."""

SPECIAL_NAMES = ["_hidden", r"from $\frac$ to $", "<b>50%</b>"]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_legend_title(ax):
    return " ".join(ax.get_legend().get_title().get_text().split())


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def get_points(ax):
    return ax.collections[0].get_offsets().data.T
