"""FFmpeg filter graphs that are freed when they are closed, and their frames as arrays."""

import gc
from collections.abc import Sequence
from typing import Self

import av.filter
import numpy as np
from av.video.frame import VideoFrame
from av.video.plane import VideoPlane

from reelfeed.media.base import Pixels

Step = tuple[str, str]  # a filter's name and its arguments


class FilterChain:
    """Filters in a row, for frames of one size and format."""

    def __init__(self, template: VideoFrame, steps: Sequence[Step], table: VideoFrame | None = None) -> None:
        """`table` is the second input of the `haldclut` step."""
        self._graph = av.filter.Graph()
        self._graph.threads = 1
        nodes = [self._add_source(template), *(self._graph.add(*step) for step in steps)]
        self._source, self._sink = nodes[0], self._graph.add("buffersink")
        self._graph.link_nodes(*nodes, self._sink)
        if table is not None:
            table_source = self._add_source(table)
            table_source.link_to(nodes[1 + [name for name, _ in steps].index("haldclut")], 0, 1)
            table_source.push(table)
            table_source.push(None)

    def push(self, frame: VideoFrame | None) -> None:
        self._source.push(frame)

    def pull(self) -> VideoFrame:
        frame = self._sink.pull()
        assert isinstance(frame, VideoFrame)
        return frame

    def close(self) -> None:
        free_graph(self._graph)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add_source(self, frame: VideoFrame) -> "av.filter.context.FilterContext":
        return self._graph.add(
            "buffer",
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
            f":colorspace={frame.colorspace}:range={frame.color_range}",
        )


def free_graph(graph: av.filter.Graph) -> None:
    # PyAV's graph and filters refer to each other, so their buffers would wait for the cycle
    # collector, which sees a few small objects and may not come for thousands of clips.
    for member in gc.get_referents(graph):
        if isinstance(member, dict | list):
            member.clear()


def plane_array(plane: VideoPlane) -> Pixels:
    """A view (h, w) of an 8-bit plane."""
    return np.ndarray((plane.height, plane.width), np.uint8, memoryview(plane), strides=(plane.line_size, 1))


def rgb_planes(frame: VideoFrame) -> list[Pixels]:
    """Views of a `gbrp` or `gbrap` frame's red, green and blue."""
    green, blue, red, *_ = frame.planes
    return [plane_array(red), plane_array(green), plane_array(blue)]
