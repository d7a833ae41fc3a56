"""Read a run back the way that TensorBoard's own server does."""

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


class Events:
    def __init__(self, directory):
        self._run = EventAccumulator(str(directory), size_guidance={"tensors": 0}).Reload()

    def tags(self, plugin):
        return set(self._run.PluginTagToContent(plugin))

    def get_plugin_content(self, plugin, tag):
        return self._run.PluginTagToContent(plugin)[tag]

    def get_series(self, tag):
        """[(step, value)], in the order written."""
        return [(event.step, make_ndarray(event.tensor_proto)) for event in self._run.Tensors(tag)]

    def scalars(self, tag):
        return [(step, float(value)) for step, value in self.get_series(tag)]

    def card(self):
        return self.get_series("report")[-1][1].item().decode()
