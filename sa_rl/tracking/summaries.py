"""Builders of TensorBoard's `Summary` messages."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalar
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.util.tensor_util import make_tensor_proto

from sa_rl.tracking import tags
from sa_rl.tracking.history import Row
from sa_rl.tracking.overview import BOUND_PATTERN, METRIC_PATTERN


def compute_chart_points(tag: str, value: float, is_charted: bool = True) -> Row:
    """Return the points to log for `tag`: `value` if it fits in float32, and possibly its log10.

    The log10 is included for an error metric if `is_charted` is true.
    """
    points = {tag: value} if abs(value) <= tags.MAX_SCALAR else {}
    if is_charted and tags.is_error_scale(tag) and 0 < value < math.inf:
        points[tags.LOG10 + tag] = math.log10(value)
    return points


def build_scalars(row: Row, described_tags: set[str]) -> Summary:
    """Build a summary of `row`. Tags not in `described_tags` get a description and are added."""
    summary = Summary()
    for tag, number in row.items():
        value = summary.value.add(tag=tag, simple_value=number)
        if tag not in described_tags:
            described_tags.add(tag)
            value.metadata.plugin_data.plugin_name = "scalars"
            value.metadata.summary_description = tags.DESCRIPTIONS.get(tag, "")
    return summary


def build_text(tag: str, markdown: str) -> Summary:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return _build_tensor(tag, markdown.encode(errors="replace"), metadata)


def build_image(tag: str, png: bytes, width: int, height: int) -> Summary:
    image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def build_hparams(settings: Mapping[str, object], run_name: str) -> Summary:
    """Build the HParams row of `settings`. `run_name` distinguishes runs with equal settings."""
    return hparams_pb(
        {name: _convert_hparam(value) for name, value in settings.items()}, trial_id=run_name
    )


def _convert_hparam(value: object) -> bool | float | str:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    # The table holds doubles, sent as JSON: a long seed would be rounded, and inf would break it.
    if isinstance(value, Real) and abs(float(value)) < 2**53:
        return float(value)
    return str(value)


def build_layout() -> Summary:
    """Build the Custom Scalars layout. It is the same for every run: TensorBoard keeps only one."""
    charts = {
        "Each algorithm's error or return (7M is 10^7 steps)": [METRIC_PATTERN],
        "log10 of its best bound (7M is 10^7 steps)": [BOUND_PATTERN],
        "Exact return of the policy, and the optimum": [tags.RETURN, tags.OPTIMAL_RETURN],
    }
    category = layout_pb2.Category(title="Learning")
    for title, patterns in charts.items():
        category.chart.add(title=title).multiline.tag.extend(f"^{tag}$" for tag in patterns)
    page = layout_pb2.Layout(category=[category]).SerializeToString()
    return _build_tensor(
        custom_scalar.CONFIG_SUMMARY_TAG, page, custom_scalar.create_summary_metadata()
    )


def _build_tensor(tag: str, content: bytes, metadata: SummaryMetadata) -> Summary:
    tensor = make_tensor_proto(content)
    return Summary(value=[Summary.Value(tag=tag, tensor=tensor, metadata=metadata)])
