import numpy as np
import pytest

from sa_rl.tracking.figures import add_legend, error_figure, plot_metric, save_figure

pytestmark = pytest.mark.filterwarnings("error")

STEPS = np.array([0, 10, 100, 1000])
ERRORS = np.array([2.0, 1.0, np.nan, 0.01])


def get_legend_labels(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_error_is_drawn_log_log_where_it_was_measured():
    band = {"error/fixed_point_low": ERRORS / 2, "error/fixed_point_high": ERRORS * 2}
    (axes,) = error_figure({"step": STEPS, "error/fixed_point": ERRORS, **band}).axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert axes.lines[0].get_xydata().tolist() == [[10, 1], [1000, 0.01]]
    assert len(axes.collections) == 1


def test_large_bound_is_clipped_and_labeled():
    figure = error_figure(
        {"step": STEPS, "error/fixed_point": ERRORS, "bound/lyapunov": np.full(4, 1e40)}
    )
    assert figure.axes[0].get_ylim()[1] <= 1e3
    assert "mean-square bound: above 1e+40" in get_legend_labels(figure)


@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_true_error_is_plotted_only_for_biased_fixed_point(bias):
    history = {"step": STEPS, "error/fixed_point": ERRORS, "error/true": ERRORS + bias}
    figure = error_figure(history | {"error/bias": np.full(4, bias)})
    assert ("error to the true values" in get_legend_labels(figure)) == (bias > 0)


@pytest.mark.parametrize("errors", [[0.0] * 4, [1.0, 1e150, 1e308, np.inf]])
def test_exact_or_a_diverging_run_can_be_drawn(tmp_path, errors):
    figure = error_figure({"step": STEPS, "error/fixed_point": np.array(errors)})
    assert save_figure(figure, tmp_path / "f", ["png"])[0].stat().st_size > 0


def test_labels_are_not_parsed_as_mathtext(tmp_path):
    figure = error_figure({"step": STEPS}, title="$^$")
    for name in "_a", r"$\oops$":
        plot_metric(figure.axes[0], {"step": STEPS, "error/true": ERRORS}, "error/true", name)
    add_legend(figure.axes[0])
    png, pdf = save_figure(figure, tmp_path / "new" / "lam=0.5")
    assert len(get_legend_labels(figure)) == 2
    assert (png.name, png.read_bytes()[1:4]) == ("lam=0.5.png", b"PNG")
    assert pdf.read_bytes().startswith(b"%PDF")
