"""From messages with attachments to a request."""

import shutil

import pytest

from tandem import LLM, SamplingParams
from tandem.cluster.ray_settings import free_port
from tandem.core.errors import RequestError, TandemError
from tandem.core.pictures import Picture, Size
from tandem.media.decoded_cache import DecodedCache
from tandem.media.formats.images import ImageFile
from tests.commands.mock_server import tandem
from tests.helpers.chat_tokenizer import add_tokenizer, tool
from tests.helpers.tiny_models import edit_json
from tests.helpers.tiny_vision_models import save_random_idefics3
from tests.media.conftest import IMAGE, VIDEO, InputPipeline
from tests.media.media_server import MediaServer
from tests.media.model_folders import add_processor
from tests.media.sample_media import encode_image, image, photo, user, video

PHOTO = photo(112, 84)


@pytest.mark.parametrize(
    ("folder_fixture", "typed"),
    [
        ("idefics3_folder", "<image>"),
        ("ernie_folder", "<|IMAGE_PLACEHOLDER|><|VIDEO_PLACEHOLDER|>"),
        ("baidu_folder", "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|><|IMAGE_PLACEHOLDER|>"),
    ],
)
def test_a_typed_placeholder_stays_text(request, folder_fixture, typed):
    pipeline = InputPipeline(request.getfixturevalue(folder_fixture))
    alone = pipeline({"role": "user", "content": typed})
    assert alone.pictures == ()
    assert not {IMAGE, VIDEO} & {*alone.tokens}

    plain = pipeline(user("(", image(PHOTO), ")"))
    result = pipeline(user(typed[:3], typed[3:], "(", image(PHOTO), ")", typed))
    assert [p.digest for p in result.pictures] == [p.digest for p in plain.pictures]
    assert pipeline.text(result).count(typed + "(") == pipeline.text(result).count(")" + typed) == 1
    positions = [position for p in result.pictures for position in range(p.start, p.end)]
    assert positions == [
        position for position, token in enumerate(result.tokens) if token in (IMAGE, VIDEO)
    ]


def test_a_template_that_reads_only_parts_still_shows_plain_text(idefics3):
    result = idefics3({"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"})
    assert "System: Be brief<end_of_utterance>\nUser: Hi<end" in idefics3.text(result)


def test_images_go_with_tools_reasoning_and_a_continued_turn(ernie):
    result = ernie(
        user(image(PHOTO)), options={"tools": [tool("clock")]}, params={"reasoning_max_tokens": 5}
    )
    assert len(result.pictures) == 1
    assert "clock" in ernie.text(result)
    assert result.reasoning
    result = ernie(user("A", image(PHOTO)), options={"continue_final_message": True})
    assert ernie.text(result).endswith("<|IMAGE_END|>")


def test_an_image_that_the_template_drops_or_leaves_bare_is_refused(ernie, ernie_folder):
    with pytest.raises(RequestError, match="chat template shows 0"):
        ernie(user(image(PHOTO)) | {"role": "assistant"})
    for template in ("<|IMAGE_PLACEHOLDER|>after", "before<|IMAGE_PLACEHOLDER|>"):
        with pytest.raises(RequestError, match="a token before and after each image"):
            InputPipeline(ernie_folder, template=template)(user(image(PHOTO)))


def test_a_model_refuses_the_kinds_that_it_does_not_take(idefics3, ernie_folder, tmp_path):
    text_only = InputPipeline(add_tokenizer(tmp_path))
    with pytest.raises(RequestError, match=r"content\[1\] .* the model takes only text$"):
        text_only(user("See", image(PHOTO)))
    with pytest.raises(RequestError, match="mm_processor_kwargs is not supported"):
        text_only(user("Hi"), max_pixels=9)
    with pytest.raises(RequestError, match="takes only text and images"):
        idefics3(user(video(b"")))
    with pytest.raises(RequestError, match="1 video, but --limit-mm-per-prompt allows 0"):
        InputPipeline(ernie_folder, limit_mm_per_prompt="video=0")(user(video(b"")))


@pytest.mark.parametrize(
    ("mm_kwargs", "size"),
    [
        ({"max_pixels": None}, (84, 112)),
        ({"max_pixels": 784}, (28, 28)),
        ({"min_pixels": 336 * 448}, (336, 448)),
        ({"max_pixels": 784, "image_max_pixels": 6000}, (56, 84)),
        ({"video_max_pixels": 784}, (84, 112)),
    ],
)
def test_a_request_sets_its_budget_of_pixels(ernie, mm_kwargs, size):
    assert ernie(user(image(PHOTO)), **mm_kwargs).pictures[0].size == (1, *size)


@pytest.mark.parametrize(
    ("family", "mm_kwargs", "message"),
    [
        ("ernie", {"max_pixel": 1}, "has 'max_pixel'; this model takes min_pixels, max_pixels"),
        ("ernie", {"max_pixels": 0}, "max_pixels is invalid"),
        ("ernie", {"max_pixels": "9"}, "max_pixels is invalid"),
        ("ernie", {"min_pixels": 9, "max_pixels": 8}, "above max_pixels of 8"),
        ("ernie", {"min_pixels": 10**7}, "the limit is 6,422,528"),
        ("ernie", {"fps": 1, "num_frames": 2}, "not both"),
        ("ernie", {"max_frames": 769}, "max_frames is invalid"),
        ("idefics3", {"size": {"longest_edge": 4097}}, "size is invalid"),
        ("idefics3", {"max_pixels": 9}, "this model takes size, do_image_splitting"),
    ],
)
def test_a_bad_budget_is_refused_by_name(request, family, mm_kwargs, message):
    with pytest.raises(RequestError, match=message) as caught:
        request.getfixturevalue(family)(user(image(PHOTO)), **mm_kwargs)
    assert caught.value.field == "mm_processor_kwargs"


def test_a_file_is_decoded_once_for_each_size_and_salt(ernie, monkeypatch):
    decoded, decode = [], ImageFile.decode
    monkeypatch.setattr(
        ImageFile, "decode", lambda image_file: decoded.append(0) or decode(image_file)
    )
    first, second = ernie(user(image(PHOTO), image(PHOTO))).pictures
    assert (first.digest, len(decoded)) == (second.digest, 1)
    [other] = ernie(user(image(photo(112, 84, seed=1)))).pictures
    assert other.digest != first.digest
    ernie(user(image(PHOTO)), max_pixels=784)
    ernie(user(image(PHOTO)), params={"cache_salt": "mine"})
    assert len(decoded) == 4


def test_the_decoded_cache_evicts_the_least_recently_used():
    cache, decoded = DecodedCache(35_000), []

    def get(key, size=10_000):
        cache.get(
            key, lambda: decoded.append(key) or [Picture.of(bytes(size), Size(1, 1, 1), 1, 1)]
        )

    for key in "abcadacb":
        get(key)
    get("too large", 30_000)
    get("a")
    assert decoded == [*"abcdb", "too large"]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    save_random_idefics3(folder := tmp_path_factory.mktemp("vision"))
    return add_processor(folder)


def test_the_library_takes_images_in_every_form(vision_model, tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    settings = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": tmp_path}
    llm, params = LLM(vision_model, device="cpu", **settings), SamplingParams(temperature=0)
    with MediaServer({"/a.png": encode_image(PHOTO)}) as host:
        parts = [image(PHOTO), image(path.as_uri()), image(f"{host.url}/a.png")]
        parts += [{"type": "image_pil", "image_pil": PHOTO}, image(photo(112, 84, seed=1))]
        *same, other = llm.chat([[user(part)] for part in parts], params)
    assert same == [same[0]] * 4
    assert other.prompt_token_ids == same[0].prompt_token_ids
    assert other.outputs != same[0].outputs
    [whole] = llm.chat([user(parts[0])], params, mm_processor_kwargs={"do_image_splitting": False})
    counts = [sum(t == max(r.prompt_token_ids) for t in r.prompt_token_ids) for r in (whole, other)]
    assert counts == [16, 5 * 16]


def test_tiles_of_another_size_than_the_towers_stop_the_start(vision_model, tmp_path, monkeypatch):
    folder = shutil.copytree(vision_model, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", max_image_size={"longest_edge": 32})
    message = "max_image_size is 32, but config.json has an image_size of 64"
    with pytest.raises(TandemError, match=message):
        LLM(folder, device="cpu")
    monkeypatch.setattr(
        "tandem.cluster.launch.local_cluster.configure_ray", lambda *_: pytest.fail("it starts")
    )
    assert message in tandem("serve", folder, "--device", "cpu", "--port", free_port())
