"""The video files that people send."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tandem.core.errors import RequestError
from tandem.media.connector import MediaContext
from tandem.media.formats import videos
from tandem.media.formats.videos import VideoFile
from tests.media.conftest import IMAGE, VIDEO, InputPipeline
from tests.media.formats.test_images import distance
from tests.media.media_server import MediaServer
from tests.media.sample_media import encode_image, encode_video, image, photo, pixels, user, video

FRAMES = [photo(112, 84, seed) for seed in range(12)]


def frame_indices(request):
    """Which of FRAMES each frame is, going by the part below the time stamp."""
    frames = np.concatenate([pixels(picture) for picture in request.pictures])[:, 28:]
    errors = [[distance(frame, np.asarray(own)[28:]) for own in FRAMES] for frame in frames]
    assert np.min(errors, axis=1).max() < 20
    return np.argmin(errors, axis=1).tolist()


@pytest.fixture(scope="module")
def video_file():
    return encode_video(FRAMES, "mp4", sound=True)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {"sound": True}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("mp4", "mpeg4", {}),
        ("mov", "libx265", {}),
        ("webm", "libvpx", {"live": "1"}),  # as a browser records, with no duration
        ("webm", "libvpx-vp9", {}),
        ("matroska", "libsvtav1", {}),
    ],
)
def test_frames_are_sampled_by_time_from_any_container(ernie, format, codec, options):
    data = encode_video(FRAMES, format, codec, **options)
    assert (VideoFile(data).count, VideoFile(data).fps) == (12, pytest.approx(10))
    request = ernie(user(video(data)), fps=2.5)
    assert frame_indices(request) == [0, 4, 8, 8]
    assert [picture.time for picture in request.pictures] == [0, 1]


def test_a_gif_is_a_video_too(ernie):
    data = encode_image(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:4], duration=250)
    assert VideoFile(data).fps == 4
    assert frame_indices(ernie(user(video(data)))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("mm_kwargs", "frames"),
    [
        ({}, [0, 1, 3, 4, 6, 7, 9, 10]),
        ({"max_frames": 4}, [0, 3, 6, 9]),
        ({"num_frames": 2}, [0, 6]),
        ({"video_fps": 0.1, "video_min_frames": 6}, [0, 2, 4, 6, 8, 10]),
        ({"min_frames": 100}, list(range(12))),
    ],
)
def test_a_request_sets_its_budget_of_frames(ernie, video_file, mm_kwargs, frames):
    assert frame_indices(ernie(user(video(video_file)), **mm_kwargs)) == frames


@pytest.mark.parametrize(
    ("folder_fixture", "token"), [("ernie_folder", VIDEO), ("baidu_folder", IMAGE)]
)
def test_videos_and_images_keep_their_order(request, video_file, folder_fixture, token):
    pipeline = InputPipeline(request.getfixturevalue(folder_fixture))
    mm_kwargs = {"num_frames": 4, "video_max_pixels": 56 * 84}
    result = pipeline(
        user(video(video_file), image(FRAMES[0]), "or", video(video_file)), **mm_kwargs
    )
    name = pipeline.renderer.tokenizer.decode([token])
    video_text = f"<|VIDEO_START|>{name * 8}<|VIDEO_END|>"
    image_text = f"<|IMAGE_START|>{'<|IMAGE_PLACEHOLDER|>' * 12}<|IMAGE_END|>"
    assert (
        f"User: Video 1:{video_text}Picture 1:{image_text}orVideo 2:{video_text}\n"
        in pipeline.text(result)
    )
    pair = [((2, 56, 56), 0), ((2, 56, 56), 1)]
    assert [(p.size, p.time) for p in result.pictures] == [*pair, ((1, 84, 112), 0), *pair]
    positions = [position for p in result.pictures for position in range(p.start, p.end)]
    assert positions == [
        position for position, own in enumerate(result.tokens) if own in (IMAGE, VIDEO)
    ]


def test_each_frame_shows_its_time(baidu_folder):
    data = encode_video([Image.new("RGB", (112, 84), "grey")] * 2)
    [pair] = InputPipeline(baidu_folder)(user(video(data))).pictures
    first, second = pixels(pair).astype(int)
    top = len(first) // 5
    assert np.abs(first - second)[:top].max() > 50
    assert np.ptp(first[top:]) < 4


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_is_turned_upright(ernie, degrees, mirrored):
    data = encode_video(FRAMES[:1] * 2, rotation=degrees, mirrored=mirrored)
    upright = FRAMES[0].rotate(degrees, expand=True)
    upright = np.asarray(ImageOps.mirror(upright) if mirrored else upright)
    [pair] = ernie(user(video(data))).pictures
    assert distance(pixels(pair)[1, 28:], upright[28:]) < 10


def test_a_damaged_video_is_refused(ernie, video_file, tmp_path):
    path = tmp_path / "for-the-web.mp4"  # with its index first
    encode_video(FRAMES, path=path, movflags="faststart")
    with av.open(path) as container:
        last = max(packet.pos or 0 for packet in container.demux())
    web = path.read_bytes()
    for data in (
        b"",
        video_file[:100],
        video_file[: len(video_file) // 2],
        web[: len(web) // 2],
        web[:last],
    ):
        with pytest.raises(RequestError, match=r"the video at messages.* damaged or cut short"):
            ernie(user(video(data)))
    with pytest.raises(RequestError, match="is not an MP4"):
        ernie(user(video(encode_image(FRAMES[0]))))
    with pytest.raises(RequestError, match="has a codec that is not supported"):
        ernie(user(video(encode_video(FRAMES, "matroska", "ffv1"))))


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_FRAMES", 11, "more than 11 frames"),
        ("MAX_FRAME_PIXELS", 112 * 84 - 1, "over 9,407 pixels"),
        ("MAX_VIDEO_PIXELS", 12 * 112 * 84 - 1, "12 frames of 112 by 84 pixels"),
    ],
)
def test_limits_are_checked_before_decoding(ernie, video_file, monkeypatch, limit, value, message):
    monkeypatch.setattr(videos, limit, value + 1)
    ernie(user(video(video_file)))
    monkeypatch.setattr(videos, limit, value)
    monkeypatch.delattr(VideoFile, "frames")
    with pytest.raises(RequestError, match=message):
        ernie(user(video(video_file)), num_frames=2)


def test_frames_may_grow_midway_but_not_past_the_limit(ernie, monkeypatch):
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("mjpeg", 10, width=112, height=84, pix_fmt="yuvj420p")
        for time, frame in enumerate([FRAMES[0], FRAMES[1].resize((1120, 840))]):
            packet = av.Packet(encode_image(frame, "JPEG"))
            packet.stream, packet.pts, packet.time_base = stream, time, Fraction(1, 10)
            container.mux(packet)
    assert frame_indices(ernie(user(video(file.getvalue())))) == [0, 1]
    monkeypatch.setattr(videos, "MAX_VIDEO_PIXELS", 1120 * 840)
    with pytest.raises(RequestError, match="the video at "):
        ernie(user(video(file.getvalue())), params={"cache_salt": "anew"})


def test_decoding_stops_when_nobody_waits_for_it(ernie, video_file, monkeypatch):
    decoded, upright = [], videos._upright
    monkeypatch.setattr(videos, "_upright", lambda *a: decoded.append(0) or upright(*a))

    def reserve(size):
        if decoded:
            raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError):
        ernie(user(video(video_file)), media_context=MediaContext(reserve=reserve))
    assert len(decoded) == 2


def test_a_file_cannot_make_ffmpeg_open_another(ernie, video_file, tmp_path, monkeypatch):
    (tmp_path / "private.mp4").write_bytes(video_file)
    monkeypatch.chdir(tmp_path)
    script = b"ffconcat version 1.0\nfile private.mp4\n"
    with av.open(io.BytesIO(script)) as unguarded:
        assert next(unguarded.decode(video=0)).width == 112
    with MediaServer({"/part.mp4": video_file}) as host:
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{host.url}/part.mp4\n"
        for data in (script, f"{playlist}#EXT-X-ENDLIST\n".encode()):
            with pytest.raises(RequestError, match="is not an MP4"):
                ernie(user(video(data)))
    assert host.requested_paths == []
