"""From messages with attachments to a request."""

import shutil

import pytest

from tandem import LLM, SamplingParams
from tandem.cluster.ray_settings import free_port
from tandem.core.errors import RequestError, TandemError
from tandem.core.pictures import Picture, Size
from tandem.media.decoded_cache import Shelf
from tandem.media.formats.images import Still
from tests.commands.mock_server import tandem
from tests.helpers.chat_tokenizer import add_tokenizer, tool
from tests.helpers.tiny_models import edit_json
from tests.helpers.tiny_vision_models import save_random_idefics3
from tests.media.conftest import IMAGE, VIDEO, Intake
from tests.media.media_server import MediaServer
from tests.media.model_folders import add_processor
from tests.media.sample_media import encode_image, image, photo, user, video

PHOTO = photo(112, 84)


@pytest.mark.parametrize(
    ("form", "typed"),
    [
        ("idefics3_folder", "<image>"),
        ("ernie_folder", "<|IMAGE_PLACEHOLDER|><|VIDEO_PLACEHOLDER|>"),
        ("baidu_folder", "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|><|IMAGE_PLACEHOLDER|>"),
    ],
)
def test_a_typed_placeholder_stays_text(request, form, typed):
    intake = Intake(request.getfixturevalue(form))
    alone = intake({"role": "user", "content": typed})
    assert alone.pictures == ()
    assert not {IMAGE, VIDEO} & {*alone.tokens}

    plain = intake(user("(", image(PHOTO), ")"))
    made = intake(user(typed[:3], typed[3:], "(", image(PHOTO), ")", typed))
    assert [p.digest for p in made.pictures] == [p.digest for p in plain.pictures]
    assert intake.text(made).count(typed + "(") == intake.text(made).count(")" + typed) == 1
    places = [place for p in made.pictures for place in range(p.start, p.end)]
    assert places == [place for place, token in enumerate(made.tokens) if token in (IMAGE, VIDEO)]


def test_a_template_that_reads_only_parts_still_shows_plain_text(idefics3):
    made = idefics3({"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"})
    assert "System: Be brief<end_of_utterance>\nUser: Hi<end" in idefics3.text(made)


def test_images_go_with_tools_reasoning_and_a_continued_turn(ernie):
    made = ernie(
        user(image(PHOTO)), options={"tools": [tool("clock")]}, params={"reasoning_max_tokens": 5}
    )
    assert len(made.pictures) == 1
    assert "clock" in ernie.text(made)
    assert made.reasoning
    made = ernie(user("A", image(PHOTO)), options={"continue_final_message": True})
    assert ernie.text(made).endswith("<|IMAGE_END|>")


def test_an_image_that_the_template_drops_or_leaves_bare_is_refused(ernie, ernie_folder):
    with pytest.raises(RequestError, match="chat template shows 0"):
        ernie(user(image(PHOTO)) | {"role": "assistant"})
    for template in ("<|IMAGE_PLACEHOLDER|>after", "before<|IMAGE_PLACEHOLDER|>"):
        with pytest.raises(RequestError, match="a token before and after each image"):
            Intake(ernie_folder, template=template)(user(image(PHOTO)))


def test_a_model_refuses_the_kinds_that_it_does_not_take(idefics3, ernie_folder, tmp_path):
    blind = Intake(add_tokenizer(tmp_path))
    with pytest.raises(RequestError, match=r"content\[1\] .* the model takes only text$"):
        blind(user("See", image(PHOTO)))
    with pytest.raises(RequestError, match="mm_processor_kwargs is not supported"):
        blind(user("Hi"), max_pixels=9)
    with pytest.raises(RequestError, match="takes only text and images"):
        idefics3(user(video(b"")))
    with pytest.raises(RequestError, match="1 video, but --limit-mm-per-prompt allows 0"):
        Intake(ernie_folder, limit_mm_per_prompt="video=0")(user(video(b"")))


@pytest.mark.parametrize(
    ("budget", "size"),
    [
        ({"max_pixels": None}, (84, 112)),
        ({"max_pixels": 784}, (28, 28)),
        ({"min_pixels": 336 * 448}, (336, 448)),
        ({"max_pixels": 784, "image_max_pixels": 6000}, (56, 84)),
        ({"video_max_pixels": 784}, (84, 112)),
    ],
)
def test_a_request_sets_its_budget_of_pixels(ernie, budget, size):
    assert ernie(user(image(PHOTO)), **budget).pictures[0].size == (1, *size)


@pytest.mark.parametrize(
    ("family", "budget", "message"),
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
def test_a_bad_budget_is_refused_by_name(request, family, budget, message):
    with pytest.raises(RequestError, match=message) as refusal:
        request.getfixturevalue(family)(user(image(PHOTO)), **budget)
    assert refusal.value.field == "mm_processor_kwargs"


def test_a_file_is_decoded_once_for_each_size_and_salt(ernie, monkeypatch):
    decoded, decode = [], Still.decode
    monkeypatch.setattr(Still, "decode", lambda still: decoded.append(0) or decode(still))
    first, second = ernie(user(image(PHOTO), image(PHOTO))).pictures
    assert (first.digest, len(decoded)) == (second.digest, 1)
    [other] = ernie(user(image(photo(112, 84, seed=1)))).pictures
    assert other.digest != first.digest
    ernie(user(image(PHOTO)), max_pixels=784)
    ernie(user(image(PHOTO)), params={"cache_salt": "mine"})
    assert len(decoded) == 4


def test_the_shelf_drops_what_was_used_longest_ago():
    shelf, made = Shelf(35_000), []

    def get(key, size=10_000):
        shelf.get(key, lambda: made.append(key) or [Picture.of(bytes(size), Size(1, 1, 1), 1, 1)])

    for key in "abcadacb":
        get(key)
    get("too large", 30_000)
    get("a")
    assert made == [*"abcdb", "too large"]


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    save_random_idefics3(folder := tmp_path_factory.mktemp("seeing"))
    return add_processor(folder)


def test_the_library_takes_images_in_every_form(seeing_model, tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    settings = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": tmp_path}
    llm, params = LLM(seeing_model, device="cpu", **settings), SamplingParams(temperature=0)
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


def test_tiles_of_another_size_than_the_towers_stop_the_start(seeing_model, tmp_path, monkeypatch):
    folder = shutil.copytree(seeing_model, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", max_image_size={"longest_edge": 32})
    message = "max_image_size is 32, but config.json has an image_size of 64"
    with pytest.raises(TandemError, match=message):
        LLM(folder, device="cpu")
    monkeypatch.setattr(
        "tandem.cluster.launch.local_cluster.configure_ray", lambda *_: pytest.fail("it starts")
    )
    assert message in tandem("serve", folder, "--device", "cpu", "--port", free_port())
