"""Every way of reading a clip or a photo that benchmarks/decode.py times. Each opens its file anew.

A function's name starts with its library, which is imported in that library's own process only.
All give (T, 3, H, W), in whatever type and memory order the library gives it.
"""

import functools
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FPS = 30


@dataclass(frozen=True)
class Job:
    path: str
    source_size: tuple[int, int]  # width, height
    indices: tuple[int, ...]
    box: tuple[int, int, int, int]  # left, top, width, height; centred, which every library can do
    size: tuple[int, int]  # width, height

    @property
    def window(self) -> tuple[slice, slice]:
        left, top, width, height = self.box
        return slice(top, top + height), slice(left, left + width)

    def filters(self, flags: str) -> str:
        left, top, width, height = self.box
        return f"crop={width}:{height}:{left}:{top},scale={self.size[0]}:{self.size[1]}:flags={flags}"


@functools.cache
def batch_buffer(num_frames: int, width: int, height: int) -> np.ndarray:
    return np.empty((num_frames, 3, height, width), np.uint8)


def reelfeed_read(job: Job) -> np.ndarray:
    from reelfeed.media import FrameRequest, open_media

    out = batch_buffer(len(job.indices), *job.size)
    with open_media(job.path) as media:
        media.read([FrameRequest(job.indices, out, job.box)])
    return out


def pyav_reference(job: Job) -> np.ndarray:
    """A plain decode from the first frame, through FFmpeg's accurate bicubic scaler."""
    import av
    import av.filter

    frames, graph = {}, av.filter.Graph()
    with av.open(job.path) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index == 0:
                steps = (job.filters("bicubic+accurate_rnd+full_chroma_int") + ",format=rgb24").split(",")
                nodes = [graph.add(*step.split("=", 1)) for step in steps]
                graph.link_nodes(graph.add_buffer(frame), *nodes, graph.add("buffersink")).configure()
            if index in job.indices:
                graph.push(frame)
                frames[index] = graph.pull().to_ndarray()
            if index == job.indices[-1]:
                break
    return np.stack([frames[index] for index in job.indices]).transpose(0, 3, 1, 2)


def pyav_bare(job: Job) -> None:
    """The floor: seek, and decode only the packets that are needed. No pixel is converted."""
    import av

    options = {"probesize": "32", "analyzeduration": "0", "codec_whitelist": "none"}
    with av.open(job.path, container_options=options) as container:
        stream = container.streams.video[0]
        codec, ticks = stream.codec_context, int(1 / (FPS * stream.time_base))
        codec.thread_count = 1
        wanted = {index * ticks for index in job.indices}
        container.seek(min(wanted), stream=stream)
        for packet in container.demux(stream):
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            codec.decode(packet)
            wanted.discard(packet.pts)
            if not wanted:
                codec.decode(None)
                return


def torch_resize(frames, job: Job, mode: str):
    """From a uint8 tensor (T, H, W, 3), which is the order that torch resizes fastest."""
    import torch

    cropped = frames[:, *job.window].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(cropped, job.size[::-1], mode=mode, antialias=True)


def decord_torch(job: Job, mode: str = "bilinear"):
    import decord
    import torch

    decord.bridge.set_bridge("torch")
    frames = decord.VideoReader(job.path, num_threads=1).get_batch(list(job.indices))
    return torch_resize(torch.as_tensor(frames), job, mode)


def decord_own(job: Job):
    import decord

    decord.bridge.set_bridge("torch")
    width, height = (round(job.source_size[axis] * job.size[axis] / job.box[2 + axis]) for axis in (0, 1))
    frames = decord.VideoReader(job.path, width=width, height=height, num_threads=1).get_batch(
        list(job.indices)
    )
    left, top = (width - job.size[0]) // 2, (height - job.size[1]) // 2
    return frames[:, top : top + job.size[1], left : left + job.size[0]].permute(0, 3, 1, 2)


def decord_vjepa(job: Job):
    """V-JEPA 2's calls: automatic threads, a seek to 0, full-size frames, and a resize in float32."""
    import decord
    import torch

    decord.bridge.set_bridge("native")
    reader = decord.VideoReader(job.path, num_threads=-1)
    reader.seek(0)
    frames = torch.tensor(reader.get_batch(list(job.indices)).asnumpy(), dtype=torch.float32)
    cropped = frames.permute(3, 0, 1, 2)[..., *job.window]
    return torch.nn.functional.interpolate(cropped, job.size[::-1], mode="bilinear").transpose(0, 1)


def torchcodec_torch(job: Job, mode: str = "bilinear"):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(job.path, seek_mode="approximate", num_ffmpeg_threads=1, dimension_order="NHWC")
    return torch_resize(decoder.get_frames_at(list(job.indices)).data, job, mode)


def torchcodec_transforms(job: Job):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import CenterCrop, Resize

    transforms = [CenterCrop((job.box[3], job.box[2])), Resize(job.size[::-1])]
    decoder = VideoDecoder(job.path, seek_mode="approximate", num_ffmpeg_threads=1, transforms=transforms)
    return decoder.get_frames_at(list(job.indices)).data


def spdl_filter(job: Job, flags: str = "bilinear") -> np.ndarray:
    import spdl.io

    window = (max(0, job.indices[0] - 0.5) / FPS, (job.indices[-1] + 0.5) / FPS)
    select = "+".join(rf"eq(round(t*{FPS})\,{index})" for index in job.indices)
    frames = spdl.io.decode_packets(
        spdl.io.demux_video(job.path, timestamp=window),
        filter_desc=f"select={select},{job.filters(flags)},format=pix_fmts=rgb24",
        decode_config=spdl.io.decode_config(decoder_options={"threads": "1"}),
    )
    return spdl.io.to_numpy(spdl.io.convert_frames(frames)).transpose(0, 3, 1, 2)


def videoreader_filter(job: Job, flags: str = "bilinear", pixel_format: str = "yuv420p") -> np.ndarray:
    from video_reader import PyVideoReader

    reader = PyVideoReader(job.path, threads=1, filter=f"{job.filters(flags)},format={pixel_format}")
    return reader.get_batch(list(job.indices)).transpose(0, 3, 1, 2)


def opencv_area(job: Job) -> np.ndarray:
    import cv2

    cv2.setNumThreads(1)
    capture = cv2.VideoCapture(job.path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    if job.indices[0]:
        capture.set(cv2.CAP_PROP_POS_FRAMES, job.indices[0])
    out = batch_buffer(len(job.indices), *job.size).reshape(-1, job.size[1], job.size[0], 3)
    for index in range(job.indices[0], job.indices[-1] + 1):
        capture.grab()
        if index in job.indices:
            small = cv2.resize(capture.retrieve()[1][job.window], job.size, interpolation=cv2.INTER_AREA)
            cv2.cvtColor(small, cv2.COLOR_BGR2RGB, out[job.indices.index(index)])
    capture.release()
    return out.transpose(0, 3, 1, 2)


def opencv_photo(job: Job) -> np.ndarray:
    import cv2

    cv2.setNumThreads(1)
    room = min(job.source_size[0] / job.size[0], job.source_size[1] / job.size[1])
    flags = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
    flag = next((flag for reduction, flag in flags.items() if reduction <= room), cv2.IMREAD_COLOR)
    picture = cv2.imdecode(np.frombuffer(Path(job.path).read_bytes(), np.uint8), flag)
    small = cv2.resize(picture, job.size, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_BGR2RGB).transpose(2, 0, 1)[None]


def pillow_photo(job: Job) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(Path(job.path).read_bytes())) as image:
        image.draft("RGB", job.size)
        return np.asarray(image.resize(job.size, Image.Resampling.BICUBIC)).transpose(2, 0, 1)[None]


def pillow_reference(job: Job) -> np.ndarray:
    """A full-size decode, through FFmpeg's accurate bicubic scaler."""
    import av
    from av.video.reformatter import Interpolation
    from PIL import Image

    flags = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
    with Image.open(job.path) as image:
        frame = av.VideoFrame.from_image(image).reformat(
            *job.size, interpolation=Interpolation.BICUBIC | flags
        )
    return frame.to_ndarray().transpose(2, 0, 1)[None]
