"""Images and videos to send, and the messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """Smooth enough to survive compression, with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def filmed(frames, format="mp4", codec="libx264", fps=10, rotation=0, **options):
    import av

    with av.open(file := io.BytesIO(), "w", format, options) as container:
        stream = container.add_stream(codec, fps)
        stream.width, stream.height = frames[0].size
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def image(source):
    """A part, of a Pillow image, a file's bytes or a URL."""
    return _part("image_url", saved(source) if isinstance(source, Image.Image) else source)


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
