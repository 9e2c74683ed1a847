"""Images and videos to send, and the messages that hold them."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """Smooth enough to survive compression, with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encode_video(frames, format="mp4", codec="libx264", path=None, **options):
    """At 10 frames a second. Options beside rotation, mirrored and sound go to the container."""
    # Under root, SVT-AV1 gives its caller real-time priority, which every later child process would
    # inherit: two busy actors then starve all else. So the caller is a thread that ends.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_encode_video, frames, format, codec, path, options).result()


def _encode_video(frames, format, codec, path, options):
    import av

    rotation, mirrored, sound = (options.pop(name, 0) for name in ("rotation", "mirrored", "sound"))
    with av.open(path or (file := io.BytesIO()), "w", format, options) as container:
        stream = container.add_stream(codec, 10)
        stream.width, stream.height = frames[0].size
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if sound:
            track = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            container.mux(track.encode(silence) + track.encode(None))
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return path.read_bytes() if path else file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def image(source):
    """A content part, from a Pillow image, a file's bytes or a URL."""
    return _part("image_url", encode_image(source) if isinstance(source, Image.Image) else source)


def video(source):
    return _part("video_url", source)


def _part(kind, source):
    return {"type": kind, kind: {"url": data_url(source) if isinstance(source, bytes) else source}}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def pixels(picture):
    """[frames, height, width, RGB]"""
    return np.frombuffer(picture.pixels, np.uint8).reshape(*picture.size, 3)
